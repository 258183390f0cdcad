// The GEMV in INT8, for weights that have one scale in a block. It uses the `Int8Weights` of the
// namespace that includes it.
//
// It waits for memory more than for arithmetic. A panel reads one line from each of a block's
// words, and asks for the line that lies a few panels further along. If the words lie a multiple of
// half a page apart, all those lines fall in one or two sets of the first-level cache. Each of a
// slab's four words then gets its own *sweep*: a loop over all rows of the chunk.

struct Int8Gemv {
  template <class D, bool kIsSmall = false>
  static void run(const Panel& chunk, const uint32_t* next_codes, const Floats* inputs) {
    if (chunk.word_stride % 512) return sweep<D, kIsSmall>(chunk, 0, 4, next_codes, inputs);
    for (int word = 0; word < 4; ++word) {
      const uint32_t* next = word < 3 ? chunk.codes + (word + 1) * chunk.word_stride : next_codes;
      sweep<D, kIsSmall>(chunk, word, word + 1, next, inputs);
    }
  }

 private:
  // `next` is the first word of the sweep after this one.
  template <class D, bool kIsSmall, class Small = SmallInt8Weights>
  static __attribute__((noinline)) void sweep(Panel panel, int first_word, int end_word,
                                              const uint32_t* next, const Floats* inputs) {
    // The bias of small levels goes into their table.
    constexpr int kBias = kIsSmall ? SmallInt8Weights::kBias : Int8Weights::kBias;
    D decoder(*panel.levels);
    if constexpr (kIsSmall) decoder.table += uint8_t{kBias};
    const Floats input_scale = splat(*panel.x.scales);
    const int32_t excess = first_word ? 0 : kBias * *panel.x.integer_sums;
    const int rows_ahead = std::min(panel.rows_left, end_word - first_word == 1 ? 192 : 64);
    const int64_t word_bytes = 4 * panel.word_stride;
    for (; panel.rows_left > 0; advance(panel)) {
      uintptr_t ahead = panel.rows_left > rows_ahead
                            ? address_of(panel.codes) + first_word * word_bytes + 4 * rows_ahead
                            : address_of(next) + 4 * (rows_ahead - panel.rows_left);
      // VNNI's instruction has a long latency, so there two sums take turns.
      constexpr int kSums = Int8Weights::kBias ? 2 : 1;
      Ints partial[kPanelVectors][kSums] = {};
      GIZQUANT_KEEP_LOOP
      for (int word = first_word; word < end_word; ++word, ahead += word_bytes) {
        GIZQUANT_UNROLL
        for (int slab = 0; slab < D::kBits; ++slab) prefetch_panel(ahead + 4 * slab * word_bytes);
        GIZQUANT_UNROLL
        for (int step = 0; step < 4 * kPanelVectors; ++step) {
          const int vector = step % kPanelVectors;
          GIZQUANT_UNROLL
          for (int upper = 0; upper < 2; ++upper) {
            const int run = step / kPanelVectors + 4 * upper;
            const Words weights = decoder.decode_int8(Slabs<D>(panel, vector, word), run);
            const Floats* quad = inputs + 4 * run + word;
            Ints& sums = partial[vector][upper % kSums];
            if constexpr (kIsSmall) {
              sums = Small::add_biased(sums, weights, as<Words>(quad[0]));
            } else if constexpr (D::kBits == 8 || Int8Weights::kBias != 0) {
              sums = Int8Weights(weights).add(sums, as<Words>(quad[0]));
            } else {
              sums = add_int8_products(sums, weights, as<Words>(quad[0]), as<Words>(quad[kQuads]));
            }
          }
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Ints total = partial[vector][0];
        if constexpr (kSums > 1) total += partial[vector][kSums - 1];
        if constexpr (kBias != 0) total -= excess;
        float* sums = panel.sums + vector * kLanes;
        const Floats scale = load_factor(panel, panel.scales, 0, vector);
        store(sums, multiply_add(to_floats(total) * input_scale, scale, load<Floats>(sums)));
      }
    }
  }
};

template <int kBits = 8>
void gemv_int8(const Panel& panel, const uint32_t* next_codes, const void* broadcast_inputs) {
  const auto* inputs = static_cast<const Floats*>(broadcast_inputs);
  if constexpr (kBits > 1) {
    if (panel.levels->bits < kBits) return gemv_int8<kBits - 1>(panel, next_codes, inputs);
  }
  if constexpr (kBits == 5 || kBits == 6) {
    if (panel.levels->kind != LevelKind::kIntegers) {
      return Int8Gemv::run<MirroredInt8Table<kBits>>(panel, next_codes, inputs);
    }
  }
  if constexpr (kBits <= 4 && !std::is_same_v<SmallInt8Weights, Int8Weights>) {
    if (panel.levels->are_small) {
      return Int8Gemv::run<Int8Decoder<kBits>, true>(panel, next_codes, inputs);
    }
  }
  Int8Gemv::run<Int8Decoder<kBits>>(panel, next_codes, inputs);
}
