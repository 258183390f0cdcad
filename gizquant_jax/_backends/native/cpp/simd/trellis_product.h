// The product with a trellis's levels. A lane is a strand, so it serves two rows.

// How the windows of t2 to t6 become levels. All their shifts are known to the compiler.
template <int kBits>
struct OwnLevels {
  static constexpr int bits = kBits, window = own_window(kBits);
  Words multiplier;

  GIZQUANT_INLINE explicit OwnLevels(const TrellisProduct& product)
      : multiplier(splat(product.multiplier)) {}

  GIZQUANT_INLINE Floats of(Words windows) const {
    return to_floats(sum_signed_bytes(windows * multiplier));
  }
};

// How windows become levels at any width and with any hash.
template <Mixing kMixing>
struct AnyLevels {
  int bits, window;
  Words multiplier, increment;

  GIZQUANT_INLINE explicit AnyLevels(const TrellisProduct& product)
      : bits(product.bits),
        window(product.window),
        multiplier(splat(product.multiplier)),
        increment(splat(product.increment)) {}

  GIZQUANT_INLINE Floats of(Words windows) const {
    const Words hash = windows * multiplier + increment;
    if constexpr (kMixing == Mixing::kSignedBytes) return to_floats(sum_signed_bytes(hash));
    if constexpr (kMixing == Mixing::kScaledBytes) {
      // With their top bits flipped, the signed bytes sum to 512 less than the unsigned ones. The
      // format adds 1024 to that sum, hence the 1536.
      const Floats sum = to_floats(sum_signed_bytes(hash ^ 0x80 * kEveryByte));
      return round_to_float16(multiply_add(sum, splat(kStep), splat(kOffset + 1536 * kStep)));
    }
    const Words halves = (hash & 0x8FFF8FFF) ^ 0x3B603B60;
    return round_to_float16(widen_normal(halves << 16) + widen_normal(halves & kHighHalf));
  }

 private:
  // The float16 numbers 0x1EEE and 0xC931.
  static constexpr float kStep = 0x1.bb8p-8f, kOffset = -0x1.4c4p3f;

  // Converts a float16 in the top half of each word, whose exponent starts with the bits 01.
  static GIZQUANT_INLINE Floats widen_normal(Words leading) {
    return as<Floats>((as<Words>(as<Ints>(leading) >> 3) & 0x8FFFFFFF) | 0x38000000);
  }

  // Subnormals need no case of their own: any level that small is already exact in float16.
  static GIZQUANT_INLINE Floats round_to_float16(Floats values) {
    const Words bits = as<Words>(values);
    return as<Floats>((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFu);
  }
};

// The GEMV's sink, which multiplies each level by one token as it is decoded.
struct TokenSums {
  const float* x;
  Floats sums[2][2] = {};  // Even and odd inputs take turns, to hide the latency of adding.

  GIZQUANT_INLINE void take(int input, int half, Floats levels) {
    sums[half][input % 2] = multiply_add(levels, splat(x[input]), sums[half][input % 2]);
  }
  GIZQUANT_INLINE void next_tile() { x += kTileSize; }
};

// The GEMM's sink, which keeps the levels as [inputs, 2].
struct KeptLevels {
  Floats* kept;

  GIZQUANT_INLINE void take(int input, int half, Floats levels) { kept[2 * input + half] = levels; }
  GIZQUANT_INLINE void next_tile() { kept += 2 * kTileSize; }
};

// Hands `sink` the levels of one span for a vector of strands. `codes` is the first strand's.
template <class Levels, class Sink>
GIZQUANT_INLINE void decode_span(const Levels& levels, const uint32_t* codes, int64_t strands,
                                 int64_t first_strand, Sink& sink) {
  const int bits = levels.bits;
  const Words mask = splat((uint32_t{1} << levels.window) - 1);
  GIZQUANT_KEEP_LOOP
  for (int tile = 0; tile < kTilesInSpan; ++tile, codes += strands, sink.next_tile()) {
    Words words[1 + kWidestTrellis];
    words[0] = load_previous_strands(codes + (bits - 1) * kTilesInSpan * strands, first_strand);
    GIZQUANT_UNROLL
    for (int word = 0; word < kWidestTrellis; ++word) {
      if (word >= bits) break;
      const uint32_t* from = codes + word * kTilesInSpan * strands;
      words[1 + word] = load<Words>(from);
      // The same word of the next span will be needed next.
      prefetch(reinterpret_cast<uintptr_t>(from) + 4 * bits * kTilesInSpan * strands);
    }
    GIZQUANT_UNROLL
    for (int place = 0; place < kStrandSize; ++place) {
      const int end = (place + 1) * bits, last = (end + 31) >> 5, shift = -end & 31;
      Words windows = words[last] >> shift;
      if (shift + levels.window > 32) windows |= words[last - 1] << (32 - shift);
      const int input = 2 * (place / 8) + place % 2 + 8 * (place / 2 % 2);
      sink.take(input, place / 4 % 2, levels.of(windows & mask));
    }
  }
}

// The tokens whose sums for two vectors of rows fit in registers.
constexpr int kTrellisTokens = kPanelVectors == 2 ? kFloatTokens : 5;

// Adds the products of a span's levels with `tokens` tokens to `sums`, which is [tokens, 2].
template <int kTokens>
void multiply_kept(const Floats* kept, const float* x, int64_t tokens, Floats* sums) {
  for (; tokens >= kTokens; tokens -= kTokens, x += kTokens * kSpan, sums += 2 * kTokens) {
    Floats partial[2 * kTokens] = {};
    GIZQUANT_PRAGMA(GCC unroll 4)
    for (int input = 0; input < kSpan; ++input) {
      GIZQUANT_UNROLL
      for (int sum = 0; sum < 2 * kTokens; ++sum) {
        const Floats value = splat(x[sum / 2 * kSpan + input]);
        partial[sum] = multiply_add(kept[2 * input + sum % 2], value, partial[sum]);
      }
    }
    GIZQUANT_UNROLL
    for (int sum = 0; sum < 2 * kTokens; ++sum) sums[sum] += partial[sum];
  }
  constexpr int kFewer = kTokens > 4 ? 4 : kTokens - 1;
  if constexpr (kFewer > 0) multiply_kept<kFewer>(kept, x, tokens, sums);
}

template <class Levels>
void sum_strands(const TrellisProduct& product, const StrandRange& range) {
  const Levels levels(product);
  const int64_t strands = product.strands, tokens = product.tokens;
  for (int64_t span = 0; span < product.columns / kSpan; ++span) {
    for (int64_t token = 0; token < tokens; ++token) {
      const float* x = product.x + token * product.columns + span * kSpan;
      std::copy_n(x, kSpan, range.inputs + token * kSpan);
    }
    const uint32_t* codes = product.codes + span * levels.bits * kTilesInSpan * strands;
    Floats* sums = reinterpret_cast<Floats*>(range.sums);
    const int64_t end = range.first + range.count;
    for (int64_t strand = range.first; strand < end; strand += kLanes, sums += 2 * tokens) {
      if (tokens == 1) {
        TokenSums sink{range.inputs};
        decode_span(levels, codes + strand, strands, strand, sink);
        for (int half = 0; half < 2; ++half) sums[half] += sink.sums[half][0] + sink.sums[half][1];
      } else {
        Floats kept[2 * kSpan];
        KeptLevels sink{kept};
        decode_span(levels, codes + strand, strands, strand, sink);
        multiply_kept<kTrellisTokens>(kept, range.inputs, tokens, sums);
      }
    }
  }
}

// Strand `g` of a ring has its rows `g` and `g + 8`.
inline void write_rows(const TrellisProduct& product, const StrandRange& range) {
  constexpr int kRun = std::min(kLanes, kStrandsInRing);
  for (int64_t token = 0; token < product.tokens; ++token) {
    float* y = product.y + 2 * (token * product.strands + range.first);
    for (int64_t strand = 0; strand < range.count; strand += kRun) {
      const int64_t vector = strand / kLanes * product.tokens + token;
      const float* sums = range.sums + 2 * vector * kLanes + strand % kLanes;
      float* rows = y + 2 * strand - strand % kStrandsInRing;
      std::copy_n(sums, kRun, rows);
      std::copy_n(sums + kLanes, kRun, rows + kStrandsInRing);
    }
  }
}

inline void multiply_strands(const TrellisProduct& product, const StrandRange& range) {
  using Sum = void (*)(const TrellisProduct&, const StrandRange&);
  constexpr Sum kByOwnWidth[] = {sum_strands<OwnLevels<2>>, sum_strands<OwnLevels<3>>,
                                 sum_strands<OwnLevels<4>>, sum_strands<OwnLevels<5>>,
                                 sum_strands<OwnLevels<6>>};
  constexpr Sum kByMixing[] = {sum_strands<AnyLevels<Mixing::kSignedBytes>>,
                               sum_strands<AnyLevels<Mixing::kScaledBytes>>,
                               sum_strands<AnyLevels<Mixing::kHalfFloats>>};
  const int bits = product.bits;
  const bool is_own = product.mixing == Mixing::kSignedBytes && product.increment == 0 &&
                      bits >= kNarrowestOwn && bits <= kWidestOwn &&
                      product.window == own_window(bits);
  std::fill_n(range.sums, 2 * range.count * product.tokens, 0.0f);
  const Sum sum =
      is_own ? kByOwnWidth[bits - kNarrowestOwn] : kByMixing[static_cast<int>(product.mixing)];
  sum(product, range);
  write_rows(product, range);
}
