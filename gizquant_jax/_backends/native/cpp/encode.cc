#include "encode.h"

#include <algorithm>

#include "kernels.h"
#include "parallel.h"

namespace gizquant {

void encode(const Kernels& kernels, int64_t threads, const Call& call) {
  const Matrices w = call.array("w");  // [stack, outputs, inputs], unless inputs come first.
  const bool inputs_first = call.number("inputs_first");
  const int64_t bits = call.number("bits");
  const Matrices signs = call.array("signs");            // Of the rotation.
  const Matrices magnitudes = call.array("magnitudes");  // The codebook, sorted.
  // The scales from which the search starts, as multiples of a block's mean magnitude.
  const Matrices starts = call.array("starts");
  // For error feedback, the LDL factors of each block's damped hessian. Else they are left out.
  const Matrices feedback_matrices = call.array("feedback_matrices");
  const Matrices error_weights = call.array("error_weights");
  // For each block, the lower triangle `T` whose `e T e.T` is the loss without damping.
  const Matrices loss_triangles = call.array("loss_triangles");
  const Matrices feedback_trials = call.array("feedback_trials");  // Multiples of the plain scale.
  const Matrices codes = call.array("codes"), scales = call.array("scales");  // The results.

  const int64_t outputs = inputs_first ? w.width : w.height;
  const int64_t inputs = inputs_first ? w.height : w.width;
  const int64_t rows = round_up(outputs, kRowMultiple), blocks = ceil_div(inputs, kBlock);

  require(bits >= 2 && bits <= kMostEncodedBits, "the native encoder takes 2 to 6 bits");
  w.require({DType::kF32, DType::kBF16, DType::kF16});
  signs.require(DType::kF32, 1, 1, kBlock);
  magnitudes.require(DType::kF32, w.count, 1, int64_t{1} << (bits - 1));
  starts.require(DType::kF32, w.count, 1, std::max<int64_t>(starts.width, 1));
  codes.require(DType::kU32, w.count, blocks * 4 * bits, rows);
  scales.require(DType::kBF16, w.count, blocks, rows);
  const bool has_feedback = !feedback_matrices.empty();
  if (has_feedback) {
    feedback_matrices.require(DType::kF32, w.count, blocks * kBlock, kBlock);
    error_weights.require(DType::kF32, w.count, blocks, kBlock);
    loss_triangles.require(DType::kF32, w.count, blocks * kBlock, kBlock);
    feedback_trials.require(DType::kF32, 1, 1, kFeedbackTrials);
  }

  const int64_t tiles = ceil_div(rows, kEncodedRows);
  parallel_for(threads, w.count * tiles, [&](int64_t task, int64_t) {
    const int64_t index = task / tiles, first_row = task % tiles * kEncodedRows;
    Encoding encoding = {};
    encoding.w = w.matrix(index);
    encoding.dtype = w.dtype;
    encoding.outputs = outputs;
    encoding.inputs = inputs;
    encoding.output_stride = inputs_first ? 1 : inputs;
    encoding.input_stride = inputs_first ? outputs : 1;
    encoding.signs = signs.matrix<const float>(0);
    encoding.magnitudes = magnitudes.matrix<const float>(index);
    encoding.starts = starts.matrix<const float>(index);
    encoding.start_count = starts.width;
    if (has_feedback) {
      encoding.feedback_matrices = feedback_matrices.matrix<const float>(index);
      encoding.error_weights = error_weights.matrix<const float>(index);
      encoding.loss_triangles = loss_triangles.matrix<const float>(index);
      encoding.feedback_trials = feedback_trials.matrix<const float>(0);
    }
    encoding.bits = static_cast<int>(bits);
    encoding.rows = rows;
    encoding.codes = codes.matrix<uint32_t>(index);
    encoding.scales = scales.matrix<uint16_t>(index);
    kernels.encode_rows(encoding, first_row, std::min<int64_t>(kEncodedRows, rows - first_row));
  });
}

}  // namespace gizquant
