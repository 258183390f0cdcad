// The product of one int8 token with weights that have one scale in a block. It uses the
// `ByteWeights` of the namespace that includes it.

struct ByteStream {
  template <class D, int kSweep>
  static void sweep(Panel panel, StreamPrefetcher ahead, const Floats* inputs) {
    const D decoder(*panel.levels);
    const float input_scale = *panel.x.scales;
    const int32_t excess = kSweep ? 0 : ByteWeights::kBias * *panel.x.integer_sums;
    for (; panel.rows_left > 0; advance(panel)) {
      Ints partial[kPanelVectors][2] = {};
      GIZQUANT_UNROLL
      for (int pass = kSweep; pass < kSweep + StreamPrefetcher::kPassesInSweep; ++pass) {
        ahead.for_pass(panel, D::kBits, pass);
        GIZQUANT_KEEP_LOOP
        for (int word = 0; word < 4; ++word) {
          ahead.for_word(panel, D::kBits, word);
          GIZQUANT_UNROLL
          for (int step = 0; step < 2 * kPanelVectors; ++step) {
            const int vector = step % kPanelVectors;
            GIZQUANT_UNROLL
            for (int upper = 0; upper < 2; ++upper) {
              const int run = 2 * pass + step / kPanelVectors + 4 * upper;
              const Words weights = decoder.decode_bytes(Slabs<D>(panel, vector, word), run);
              const Floats* quad = inputs + 4 * run + word;
              // A fused product and sum is slow to give its result, so two of them take turns.
              Ints& sums = partial[vector][ByteWeights::kBias ? upper : 0];
              if constexpr (D::kBits == 8 || ByteWeights::kBias != 0) {
                sums = ByteWeights(weights).add(sums, as<Words>(quad[0]));
              } else {
                sums =
                    add_byte_products(sums, weights, as<Words>(quad[0]), as<Words>(quad[kQuads]));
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
void stream_bytes(const Panel& panel, const void* prefetcher, const void* spread_inputs) {
  if (panel.levels->bits == kBits) {
    using D = std::conditional_t<(kBits > 4), Integers<kBits>, SmallInt8Table<kBits>>;
    const auto& ahead = *static_cast<const StreamPrefetcher*>(prefetcher);
    const auto* inputs = static_cast<const Floats*>(spread_inputs);
    ByteStream::sweep<D, 0>(panel, ahead, inputs);
    if constexpr (StreamPrefetcher::kSweeps == 2) ByteStream::sweep<D, 1>(panel, ahead, inputs);
  } else if constexpr (kBits > 1) {
    stream_bytes<kBits - 1>(panel, prefetcher, spread_inputs);
  }
}
