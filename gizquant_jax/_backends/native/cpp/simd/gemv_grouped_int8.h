// The GEMV in INT8, for weights that have a scale for each 16, 32 or 64 inputs. `word_sweeps.h`
// describes a summer.
//
// A quad's even bytes are inputs from the first half of the block, and its odd bytes from the
// second. Codes and inputs are therefore rearranged, so that a product of pairs sums each half of
// the block in its own half of a word. A *stretch* is the 16 or 32 inputs, in each half of the
// block, whose products are summed together.

// Each word's even bytes, and then its odd ones.
GIZQUANT_INLINE Words with_halves_apart(Words words) {
  alignas(16) static constexpr uint8_t kOrder[] = {0, 2,  1, 3,  4,  6,  5,  7,
                                                   8, 10, 9, 11, 12, 14, 13, 15};
  return as<Words>(shuffle(as<Bytes>(words), load_table(kOrder)));
}

GIZQUANT_INLINE Ints low_halves(Halves pairs) { return as<Ints>(as<Words>(pairs) << 16) >> 16; }
GIZQUANT_INLINE Ints high_halves(Halves pairs) { return as<Ints>(pairs) >> 16; }

// What the summers of groups share. A stretch has `kInputs` inputs in each half of the block.
template <int kInputs>
struct StretchSummer {
  static constexpr int kStretches = kBlock / 2 / kInputs, kRunsInStretch = 8 / kStretches;

  Words inputs[8];  // The quad of each run.
  // These are by half of the block, and then by stretch.
  Floats input_scales[2][kStretches];
  const float* scales[2][kStretches];

  GIZQUANT_INLINE StretchSummer(const Panel& chunk, int word) {
    GIZQUANT_UNROLL
    for (int run = 0; run < 8; ++run) inputs[run] = quad_of(chunk, run, word);
    GIZQUANT_UNROLL
    for (int index = 0; index < 2 * kStretches; ++index) {
      const int half = index / kStretches, stretch = index % kStretches, input = index * kInputs;
      input_scales[half][stretch] = splat(chunk.x.scales[input >> chunk.scales.segment_bits]);
      scales[half][stretch] = chunk.scales.of_input(input);
    }
  }

  static GIZQUANT_INLINE Words quad_of(const Panel& chunk, int run, int word) {
    return with_halves_apart(splat(chunk.x.words[4 * run + word]));
  }

  GIZQUANT_INLINE Floats scale(int half, int stretch, int row) const {
    return load<Floats>(scales[half][stretch] + row);
  }
};

// Codes that are their levels less a constant.
template <int kBits>
struct UnsignedCodes : Decoder<kBits> {
  // The narrowest plane has a code's top bit, which is the only one that `flip` may change.
  static constexpr int kTopWidth = kBits & -kBits, kTopStart = kBits - kTopWidth;
  Words flip;

  GIZQUANT_INLINE explicit UnsignedCodes(const Levels& levels)
      : flip(splat((levels.flip >> kTopStart) * (0xFFFFFFFF / ((1u << kTopWidth) - 1)))) {}

  static GIZQUANT_INLINE Words arrange(Words word) { return with_halves_apart(word); }

  GIZQUANT_INLINE Words decode(const Slabs<UnsignedCodes>& slabs, int run) const {
    Words codes = field_of<kTopWidth>(slabs[kTopStart + run % kTopWidth] ^ flip, run, kTopStart);
    if constexpr (kTopWidth < 4) codes |= plane_of<4>(slabs, run);
    if constexpr (kTopWidth < 2) codes |= plane_of<2>(slabs, run);
    return codes;
  }
};

// For integers of up to 6 bits, whose sums stay in 16 bits. They may wrap around on the way, but
// they end as the sums of `code - kMiddle` times the inputs, which fit.
template <int kBits, int kInputs>
struct NarrowSummer : StretchSummer<kInputs> {
  using D = UnsignedCodes<kBits>;
  using Base = StretchSummer<kInputs>;
  using Base::kRunsInStretch;
  using Base::kStretches;
  static constexpr int kMiddle = 1 << (kBits - 1);
  static constexpr int kWordsInSums = kMiddle * 127 * kInputs <= INT16_MAX ? 4 : 2;
  static_assert(kMiddle * 127 * kInputs * kWordsInSums / 4 <= INT16_MAX);

  struct Sums {
    Halves of_stretch[kStretches];
  };

  D decoder;
  Sums initial_sums;
  Floats middle_products[2][kStretches];  // The middle code's level times the inputs of a sum.

  GIZQUANT_INLINE NarrowSummer(const Panel& chunk, int word)
      : Base(chunk, word), decoder(*chunk.levels) {
    const int first_word = word / kWordsInSums * kWordsInSums;
    const float middle_level = static_cast<float>(kMiddle + chunk.levels->lowest);
    GIZQUANT_UNROLL
    for (int stretch = 0; stretch < kStretches; ++stretch) {
      Halves inputs = {};
      for (int quad = 0; quad < kRunsInStretch * kWordsInSums; ++quad) {
        const int run = stretch * kRunsInStretch + quad / kWordsInSums;
        inputs += pair_products(splat(kEveryByte),
                                Base::quad_of(chunk, run, first_word + quad % kWordsInSums));
      }
      initial_sums.of_stretch[stretch] = -(inputs * uint16_t{kMiddle});
      middle_products[0][stretch] =
          to_floats(low_halves(inputs)) * middle_level * this->input_scales[0][stretch];
      middle_products[1][stretch] =
          to_floats(high_halves(inputs)) * middle_level * this->input_scales[1][stretch];
    }
  }

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, Sums& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step);
      sums.of_stretch[run / kRunsInStretch] +=
          pair_products(decoder.decode(slabs, run), this->inputs[run]);
    }
  }

  GIZQUANT_INLINE Floats finish(const Sums& sums, int row, Floats total) const {
    GIZQUANT_UNROLL
    for (int index = 0; index < 2 * kStretches; ++index) {
      const int stretch = index / 2, half = index % 2;
      const Halves both = sums.of_stretch[stretch];
      const Floats product =
          multiply_add(to_floats(half ? high_halves(both) : low_halves(both)),
                       this->input_scales[half][stretch], middle_products[half][stretch]);
      total = multiply_add(product, this->scale(half, stretch, row), total);
    }
    return total;
  }
};

// For any int8 levels, whose products are summed in 32 bits.
template <int kBits, int kInputs>
struct WideSummer : StretchSummer<kInputs> {
  using D = Int8Decoder<kBits>;
  using Base = StretchSummer<kInputs>;
  using Base::kRunsInStretch;
  using Base::kStretches;
  static constexpr int kWordsInSums = 4;

  // The first half's sum is the difference of these, which are cheaper to add to.
  struct Sums {
    Ints of_both_halves[kStretches], of_second_half[kStretches];
  };

  D decoder;
  Sums initial_sums = {};

  GIZQUANT_INLINE WideSummer(const Panel& chunk, int word)
      : Base(chunk, word), decoder(*chunk.levels) {}

  GIZQUANT_INLINE void add(const Slabs<D>& slabs, Sums& sums) const {
    GIZQUANT_UNROLL
    for (int step = 0; step < 8; ++step) {
      const int run = run_by_slab(step), stretch = run / kRunsInStretch;
      const Int8Weights weights(with_halves_apart(decoder.decode_int8(slabs, run)));
      const Halves pairs = weights.pairs(this->inputs[run]);
      sums.of_both_halves[stretch] = add_halves(sums.of_both_halves[stretch], pairs);
      sums.of_second_half[stretch] += high_halves(pairs);
    }
  }

  GIZQUANT_INLINE Floats finish(const Sums& sums, int row, Floats total) const {
    GIZQUANT_UNROLL
    for (int index = 0; index < 2 * kStretches; ++index) {
      const int stretch = index / 2, half = index % 2;
      const Ints second = sums.of_second_half[stretch];
      const Floats sum = to_floats(half ? second : sums.of_both_halves[stretch] - second);
      total = multiply_add(sum * this->input_scales[half][stretch], this->scale(half, stretch, row),
                           total);
    }
    return total;
  }
};

// It takes the levels that `has_grouped_gemv` accepts.
inline void gemv_grouped_int8(const Panel& chunk, const void* next_chunk) {
  const NextChunk& next = *static_cast<const NextChunk*>(next_chunk);
  const int bits = chunk.levels->bits;
  const bool has_long_groups = chunk.scales.segment_bits > 4;
  if (has_narrow_codes(*chunk.levels)) {
    if (bits == 2) return sweep_words<NarrowSummer<2, 16>>(chunk, next);
    if (bits == 3) return sweep_words<NarrowSummer<3, 16>>(chunk, next);
    if (bits == 4 && has_long_groups) return sweep_words<NarrowSummer<4, 32>>(chunk, next);
    if (bits == 4) return sweep_words<NarrowSummer<4, 16>>(chunk, next);
    if (bits == 5) return sweep_words<NarrowSummer<5, 16>>(chunk, next);
    return sweep_words<NarrowSummer<6, 16>>(chunk, next);
  }
  if (bits == 4 && has_long_groups) return sweep_words<WideSummer<4, 32>>(chunk, next);
  if (bits == 4) return sweep_words<WideSummer<4, 16>>(chunk, next);
  if (has_long_groups) return sweep_words<WideSummer<8, 32>>(chunk, next);
  sweep_words<WideSummer<8, 16>>(chunk, next);
}
