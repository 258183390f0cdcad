// `x @ weight.T` in float32 for a dense 16-bit weight. XLA would first convert all of it.

#include "dense.h"

#include "call.h"
#include "kernels.h"
#include "parallel.h"

namespace gizquant {

void dense_linear(const Kernels& kernels, int64_t threads, const Call& call) {
  // `DenseProduct` describes these for one matrix of the stack.
  const Matrices x = call.array("x"), weight = call.array("weight"), y = call.array("y");
  x.require({DType::kF32});
  weight.require({DType::kBF16, DType::kF16});
  weight.require(weight.dtype, x.count, weight.height, x.width);
  y.require(DType::kF32, x.count, x.height, weight.height);
  require(x.width > 0, "a product needs inputs");

  // A tile's rows stay in the second-level cache while all tokens pass.
  constexpr int64_t kWeightsInTile = 1 << 16;
  const int64_t height = round_up(ceil_div(kWeightsInTile, x.width), kRowMultiple);
  const int64_t tiles = ceil_div(weight.height, height);
  const int64_t workers = workers_for(x.count * x.height * x.width * weight.height, threads);
  parallel_for(workers, x.count * tiles, [&](int64_t task, int64_t) {
    const int64_t matrix = task / tiles, first_row = task % tiles * height;
    const DenseProduct product{x.matrix<const float>(matrix),
                               weight.matrix<const uint16_t>(matrix),
                               weight.dtype,
                               y.matrix<float>(matrix),
                               x.height,
                               weight.height,
                               x.width};
    kernels.multiply_dense(product, first_row, std::min(height, weight.height - first_row));
  });
}

}  // namespace gizquant
