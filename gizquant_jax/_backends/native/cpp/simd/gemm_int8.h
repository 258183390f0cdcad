// The GEMM of a decoded panel in INT8.
//
// `Int8Weights` holds four weights in each lane, ready for its instructions. It has:
//   kTokens            how many tokens have their sums in registers
//   kBias              added to each weight, if the instructions need them unsigned
//   Int8Weights(quads)
//   add(sums, inputs)  `sums` plus the four products in each lane
//   pairs(inputs)      each two products summed into an int16, except in an extension
//
// `SmallInt8Weights` is the same for weights from -64 to 63, for which x86 needs fewer
// instructions.

template <class Weights>
struct Int8Microkernel {
  template <int kTokens>
  static void run(const Panel& panel, const void* decoded, int64_t first_token) {
    const Words* quads = static_cast<const Words*>(decoded);
    const uint32_t* x = panel.x.words + first_token * kQuads;
    const int segments = panel.scales.segments(), length = 1 << (panel.scales.segment_bits - 2);
    for (int segment = 0; segment < segments; ++segment) {
      Ints partial[kTokens][kPanelVectors] = {};
      GIZQUANT_KEEP_LOOP
      for (const uint32_t* end = x + length; x < end; ++x, quads += kPanelVectors) {
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          const Weights weights(quads[vector]);
          GIZQUANT_UNROLL
          for (int token = 0; token < kTokens; ++token) {
            Ints& sums = partial[token][vector];
            sums = weights.add(sums, splat(x[token * kQuads]));
          }
        }
      }
      GIZQUANT_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const int64_t place = first_token + token;
        const int32_t excess = Weights::kBias * panel.x.integer_sums[place * segments + segment];
        const float input_scale = panel.x.scales[place * segments + segment];
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          float* sums = panel.sums + place * kPanelRows + vector * kLanes;
          Floats scale = load_factor(panel, panel.scales, 4 * length * segment, vector);
          Floats product = to_floats(partial[token][vector] - excess) * input_scale;
          store(sums, multiply_add(product, scale, load<Floats>(sums)));
        }
      }
    }
  }
};

inline void gemm_int8(const Panel& panel, const void* quads) {
  if (panel.levels->are_small && !panel.multipliers.values) {
    return for_all_tokens<Int8Microkernel<SmallInt8Weights>, SmallInt8Weights::kTokens>(panel,
                                                                                        quads);
  }
  for_all_tokens<Int8Microkernel<Int8Weights>, Int8Weights::kTokens>(panel, quads);
}
