// The GEMV in INT8, for weights that have a scale for each 16, 32 or 64 inputs. Its passes are
// those of `gemv_float.h`. It uses the `Int8Weights` of the namespace that includes it.
//
// A quad's even bytes belong to one group, and its odd bytes to another. A *stretch* is the eight
// quads of two runs, which have 16 inputs of each. Its `add` keeps the two groups apart.

// For codes that are their levels less a constant. Each group gets its own half of a word, where
// products are summed in 16 bits for as long as they fit.
template <int kCodeBits, bool kFlips>
struct NarrowStretch : Decoder<kCodeBits> {
  static constexpr int kBits = kCodeBits, kQuadsInSum = kBits <= 4 ? 8 : kBits == 5 ? 4 : 2;
  static constexpr int kTopWidth = kBits & -kBits, kTopStart = kBits - kTopWidth;
  static constexpr uint32_t kSignBits = 0xFFFFFFFF / ((1 << kTopWidth) - 1) << (kTopWidth - 1);
  const int32_t lacking;  // What a weight lacks of its level.

  GIZQUANT_INLINE explicit NarrowStretch(const Levels& levels) : lacking(levels.lowest) {}

  static GIZQUANT_INLINE Words arrange(Words word) { return with_groups_apart(word); }

  GIZQUANT_INLINE void add(const Panel& panel, int vector, int first_run, const Floats* inputs,
                           Ints& even, Ints& odd) const {
    GIZQUANT_UNROLL
    for (int first = 0; first < 8; first += kQuadsInSum) {
      Halves sums = {};
      GIZQUANT_UNROLL
      for (int quad = 4 * first_run + first; quad < 4 * first_run + first + kQuadsInSum; ++quad) {
        const Slabs<NarrowStretch> slabs(panel, vector, quad % 4);
        const int run = quad / 4;
        // The top plane's sign bits are flipped a whole word at a time.
        const Words top = slabs[kTopStart + run % kTopWidth] ^ (kFlips ? kSignBits : 0);
        Words codes = field_of<kTopWidth>(top, run, kTopStart);
        if constexpr (kBits > 4) codes |= plane_of<4>(slabs, run);
        sums += pair_products(codes, as<Words>(inputs[2 * kQuads + quad]));
      }
      even += as<Ints>(as<Words>(sums) << 16) >> 16;
      odd += as<Ints>(sums) >> 16;
    }
  }
};

// For any int8 levels. A quad is multiplied twice, each time with zeros for the other group.
template <int kCodeBits>
struct WideStretch {
  static constexpr int kBits = kCodeBits, lacking = -Int8Weights::kBias;
  const Int8Decoder<kBits> decoder;

  GIZQUANT_INLINE explicit WideStretch(const Levels& levels) : decoder(levels) {}

  GIZQUANT_INLINE void add(const Panel& panel, int vector, int first_run, const Floats* inputs,
                           Ints& even, Ints& odd) const {
    GIZQUANT_UNROLL
    for (int quad = 4 * first_run; quad < 4 * first_run + 8; ++quad) {
      const Slabs<Int8Decoder<kBits>> slabs(panel, vector, quad % 4);
      const Int8Weights weights(decoder.decode_int8(slabs, quad / 4));
      even = weights.add(even, as<Words>(inputs[quad]));
      odd = weights.add(odd, as<Words>(inputs[kQuads + quad]));
    }
  }
};

template <class Stretch, int kSweep = 0>
void sweep_stretches(const Panel& chunk, GemvPrefetcher ahead, const Floats* inputs) {
  const Stretch stretch(*chunk.levels);
  const FactorPlaces scales(chunk.scales);
  const Floats input_scale = splat(*chunk.x.scales);
  Ints starts[kBlock / 16] = {};
  for (int segment = 0; segment < chunk.scales.segments(); ++segment) {
    const int32_t lacking = stretch.lacking * chunk.x.integer_sums[segment];
    starts[segment << (chunk.scales.segment_bits - 4)] += lacking;
  }
  for (Panel panel = chunk; panel.rows_left > 0; advance(panel)) {
    GIZQUANT_UNROLL
    for (int pass = kSweep; pass < kSweep + GemvPrefetcher::kPassesInSweep; ++pass) {
      ahead.for_pass(panel, kPanelRows, Stretch::kBits, pass);
      for (int word = 0; word < 4; ++word) ahead.for_word(panel, Stretch::kBits, word);
      GIZQUANT_KEEP_LOOP
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Floats total = {};
        GIZQUANT_UNROLL
        for (int upper = 0; upper < 2; ++upper) {
          const int low = first_input(pass, upper, 0), high = first_input(pass, upper, 1);
          Ints even = starts[low / 16], odd = starts[high / 16];
          stretch.add(panel, vector, low / 8, inputs, even, odd);
          total = multiply_add(to_floats(even), scales.load_for(panel, low, vector), total);
          total = multiply_add(to_floats(odd), scales.load_for(panel, high, vector), total);
        }
        float* sums = panel.sums + vector * kLanes;
        store(sums, multiply_add(total, input_scale, load<Floats>(sums)));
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
