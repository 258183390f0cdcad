// The GEMV in INT8, for weights that have one scale in a block. Its loops are those of
// `gemv_float.h`. It uses the `Int8Weights` of the namespace that includes it.

struct Int8Gemv {
  template <class D, int kSweep>
  static void sweep(Panel panel, GemvPrefetcher ahead, const Floats* inputs) {
    const D decoder(*panel.levels);
    const float input_scale = *panel.x.scales;
    const int32_t excess = kSweep ? 0 : Int8Weights::kBias * *panel.x.integer_sums;
    for (; panel.rows_left > 0; advance(panel)) {
      Ints partial[kPanelVectors][2] = {};
      GIZQUANT_UNROLL
      for (int pass = kSweep; pass < kSweep + GemvPrefetcher::kPassesInSweep; ++pass) {
        ahead.for_pass(panel, kPanelRows, D::kBits, pass);
        GIZQUANT_KEEP_LOOP
        for (int word = 0; word < 4; ++word) {
          ahead.for_word(panel, D::kBits, word);
          GIZQUANT_UNROLL
          for (int step = 0; step < 2 * kPanelVectors; ++step) {
            const int vector = step % kPanelVectors;
            GIZQUANT_UNROLL
            for (int upper = 0; upper < 2; ++upper) {
              const int run = 2 * pass + step / kPanelVectors + 4 * upper;
              const Words weights = decoder.decode_int8(Slabs<D>(panel, vector, word), run);
              const Floats* quad = inputs + 4 * run + word;
              // VNNI's instruction has a long latency, so there two sums take turns.
              Ints& sums = partial[vector][Int8Weights::kBias ? upper : 0];
              if constexpr (D::kBits == 8 || Int8Weights::kBias != 0) {
                sums = Int8Weights(weights).add(sums, as<Words>(quad[0]));
              } else {
                sums =
                    add_int8_products(sums, weights, as<Words>(quad[0]), as<Words>(quad[kQuads]));
              }
            }
          }
        }
      }
      GIZQUANT_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        float* sums = panel.sums + vector * kLanes;
        Floats product = to_floats(partial[vector][0] + partial[vector][1] - excess) * input_scale;
        Floats scale = load_factor(panel, panel.scales, 0, vector);
        store(sums, multiply_add(product, scale, load<Floats>(sums)));
      }
    }
  }
};

template <int kBits = 8>
void gemv_int8(const Panel& panel, const void* prefetcher, const void* broadcast_inputs) {
  if (panel.levels->bits == kBits) {
    using D = Int8Decoder<kBits>;
    const auto& ahead = *static_cast<const GemvPrefetcher*>(prefetcher);
    const auto* inputs = static_cast<const Floats*>(broadcast_inputs);
    Int8Gemv::sweep<D, 0>(panel, ahead, inputs);
    if constexpr (GemvPrefetcher::kSweeps == 2) Int8Gemv::sweep<D, 1>(panel, ahead, inputs);
  } else if constexpr (kBits > 1) {
    gemv_int8<kBits - 1>(panel, prefetcher, broadcast_inputs);
  }
}
