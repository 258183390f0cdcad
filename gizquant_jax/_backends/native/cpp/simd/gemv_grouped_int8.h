// The GEMV in INT8, for weights that have a scale for each 16, 32 or 64 inputs. Its passes are
// those of `gemv_float.h`. It uses the `Int8Weights` of the namespace that includes it.
//
// A quad's even bytes belong to one group, and its odd bytes to another. A *stretch* is the eight
// quads of two runs, which have 16 inputs of each. Its `add` takes the two quads of one word, and
// keeps the groups apart.

struct StretchSums {
  Ints even, odd;
  Halves both;  // Those that are still in 16 bits: each word's low half is even.

  GIZQUANT_INLINE void widen() {
    even += as<Ints>(as<Words>(both) << 16) >> 16;
    odd += as<Ints>(both) >> 16;
    both = Halves{};
  }
};

// For codes that are their levels less a constant. Each group gets its own half of a word, where
// products are summed in 16 bits for as long as they fit.
template <int kCodeBits, bool kFlips>
struct NarrowStretch : Decoder<kCodeBits> {
  static constexpr int kBits = kCodeBits;
  static constexpr int kTopWidth = kBits & -kBits, kTopStart = kBits - kTopWidth;
  static constexpr uint32_t kSignBits = 0xFFFFFFFF / ((1 << kTopWidth) - 1) << (kTopWidth - 1);
  const int32_t lacking;  // What a weight lacks of its level.

  GIZQUANT_INLINE explicit NarrowStretch(const Levels& levels) : lacking(levels.lowest) {}

  static GIZQUANT_INLINE Words arrange(Words word) { return with_groups_apart(word); }

  GIZQUANT_INLINE void add(const Panel& panel, int vector, int word, int first_run,
                           const Floats* inputs, StretchSums& sums) const {
    const Slabs<NarrowStretch> slabs(panel, vector, word);
    GIZQUANT_UNROLL
    for (int run = first_run; run < first_run + 2; ++run) {
      // The top plane's sign bits are flipped a whole word at a time.
      const Words top = slabs[kTopStart + run % kTopWidth] ^ (kFlips ? kSignBits : 0);
      Words codes = field_of<kTopWidth>(top, run, kTopStart);
      if constexpr (kBits > 4) codes |= plane_of<4>(slabs, run);
      sums.both += pair_products(codes, as<Words>(inputs[2 * kQuads + 4 * run + word]));
    }
    if constexpr (kBits > 4) sums.widen();
  }
};

// For any int8 levels. A quad is multiplied twice, each time with zeros for the other group.
template <int kCodeBits>
struct WideStretch {
  static constexpr int kBits = kCodeBits, lacking = -Int8Weights::kBias;
  const Int8Decoder<kBits> decoder;

  GIZQUANT_INLINE explicit WideStretch(const Levels& levels) : decoder(levels) {}

  GIZQUANT_INLINE void add(const Panel& panel, int vector, int word, int first_run,
                           const Floats* inputs, StretchSums& sums) const {
    const Slabs<Int8Decoder<kBits>> slabs(panel, vector, word);
    GIZQUANT_UNROLL
    for (int run = first_run; run < first_run + 2; ++run) {
      const Int8Weights weights(decoder.decode_int8(slabs, run));
      sums.even = weights.add(sums.even, as<Words>(inputs[4 * run + word]));
      sums.odd = weights.add(sums.odd, as<Words>(inputs[kQuads + 4 * run + word]));
    }
  }
};

template <class Stretch, int kSweep = 0>
void sweep_stretches(const Panel& chunk, GemvPrefetcher ahead, const Floats* inputs) {
  const Stretch stretch(*chunk.levels);
  const FactorPlaces scales(chunk.scales);
  Floats input_scales[kBlock / 16];
  Ints starts[kBlock / 16] = {};
  for (int index = 0; index < kBlock / 16; ++index) {
    const int segment = 16 * index >> chunk.scales.segment_bits;
    input_scales[index] = splat(chunk.x.scales[segment]);
    if (segment << chunk.scales.segment_bits == 16 * index) {
      starts[index] += stretch.lacking * chunk.x.integer_sums[segment];
    }
  }
  for (Panel panel = chunk; panel.rows_left > 0; advance(panel)) {
    GIZQUANT_UNROLL
    for (int pass = kSweep; pass < kSweep + GemvPrefetcher::kPassesInSweep; ++pass) {
      ahead.for_pass(panel, kPanelRows, Stretch::kBits, pass);
      StretchSums partial[kPanelVectors][2] = {};
      GIZQUANT_KEEP_LOOP
      for (int word = 0; word < 4; ++word) {
        ahead.for_word(panel, Stretch::kBits, word);
        GIZQUANT_UNROLL
        for (int step = 0; step < 2 * kPanelVectors; ++step) {
          const int vector = step / 2, upper = step % 2;
          stretch.add(panel, vector, word, 2 * pass + 4 * upper, inputs, partial[vector][upper]);
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Floats total = load<Floats>(panel.sums + vector * kLanes);
        GIZQUANT_UNROLL
        for (int part = 0; part < 4; ++part) {
          const int upper = part / 2, half = part % 2, input = first_input(pass, upper, half);
          StretchSums& sums = partial[vector][upper];
          sums.widen();
          const Floats sum = to_floats((half ? sums.odd : sums.even) + starts[input / 16]);
          const Floats scale = scales.load_for(panel, input, vector);
          total = multiply_add(sum * input_scales[input / 16], scale, total);
        }
        store(panel.sums + vector * kLanes, total);
      }
    }
  }
  if constexpr (kSweep + 1 < GemvPrefetcher::kSweeps) {
    sweep_stretches<Stretch, kSweep + 1>(chunk, ahead, inputs);
  }
}

// It takes the levels that `has_grouped_gemv` accepts.
inline void gemv_grouped_int8(const Panel& panel, const void* prefetcher, const void* inputs) {
  const Levels& levels = *panel.levels;
  auto sweep = levels.bits == 8 ? sweep_stretches<WideStretch<8>> : sweep_stretches<WideStretch<4>>;
  if (has_narrow_codes(levels)) {
    if (levels.bits == 4 && !levels.flip) sweep = sweep_stretches<NarrowStretch<4, false>>;
    if (levels.bits == 4 && levels.flip) sweep = sweep_stretches<NarrowStretch<4, true>>;
    if (levels.bits == 5 && !levels.flip) sweep = sweep_stretches<NarrowStretch<5, false>>;
    if (levels.bits == 5 && levels.flip) sweep = sweep_stretches<NarrowStretch<5, true>>;
    if (levels.bits == 6) sweep = sweep_stretches<NarrowStretch<6, true>>;
  }
  sweep(panel, *static_cast<const GemvPrefetcher*>(prefetcher), static_cast<const Floats*>(inputs));
}
