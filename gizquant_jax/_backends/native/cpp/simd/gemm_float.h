// The GEMM of a decoded panel in float32 or bfloat16. Its sums are float32.
//
// `Step` multiplies one 32-bit element of the weights with one of a token. It has:
//   kSteps                      such elements in a block
//   inputs(x)                   the tokens' elements
//   add(sums, weights, input)

template <class Step>
struct FloatMicrokernel {
  template <int kTokens>
  static void run(const Panel& panel, const void* decoded, int64_t first_token) {
    const Floats* weights = static_cast<const Floats*>(decoded);
    const auto* x = Step::inputs(panel.x) + first_token * Step::kSteps;
    // Each block is summed from zero, which keeps the rounding error of a long row small.
    Floats partial[kTokens][kPanelVectors] = {};
    GIZQUANT_PRAGMA(GCC unroll 4)
    for (int step = 0; step < Step::kSteps; ++step, weights += kPanelVectors) {
      if constexpr (kLanes == 16) {  // AVX-512 would otherwise wait for the next tokens' inputs.
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x) +
                                                         4 * kTokens * (Step::kSteps + step)));
      }
      GIZQUANT_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        auto input = splat(x[token * Step::kSteps + step]);
        GIZQUANT_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          partial[token][vector] = Step::add(partial[token][vector], weights[vector], input);
        }
      }
    }
    float* sums = panel.sums + first_token * kPanelRows;
    GIZQUANT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector, sums += kLanes) {
      const bool scaled = panel.scaling == Scaling::kOfSums;
      const Floats scale = scaled ? load_factor(panel, panel.scales, 0, vector) : splat(1.0f);
      GIZQUANT_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        float* total = sums + token * kPanelRows;
        store(total, multiply_add(partial[token][vector], scale, load<Floats>(total)));
      }
    }
  }
};
