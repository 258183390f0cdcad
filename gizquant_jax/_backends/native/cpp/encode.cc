#include "encode.h"

#include <algorithm>

#include "kernels.h"

namespace gizquant {

void encode(const Kernels& kernels, const ThreadPool& pool, const EncodeOperands& operands,
            const EncodeOptions& options) {
  const Matrices& w = operands.w;
  const bool inputs_first = options.inputs_first != 0;
  const int64_t outputs = inputs_first ? w.width : w.height;
  const int64_t inputs = inputs_first ? w.height : w.width;
  const int64_t rows = round_up(outputs, kRowMultiple), blocks = ceil_div(inputs, kBlock);

  require(options.bits >= 2 && options.bits <= 4, "the native encoder takes 2 to 4 bits");
  require_dtype("w", w, {DType::kF32, DType::kBF16, DType::kF16});
  require_dtype("signs", operands.signs, {DType::kF32});
  require_shape("signs", operands.signs, 1, 1, kBlock);
  require_dtype("magnitudes", operands.magnitudes, {DType::kF32});
  require_shape("magnitudes", operands.magnitudes, w.count, 1, int64_t{1} << (options.bits - 1));
  require_dtype("starts", operands.starts, {DType::kF32});
  require_shape("starts", operands.starts, w.count, 1, std::max<int64_t>(operands.starts.width, 1));
  require_dtype("codes", operands.codes, {DType::kU32});
  require_shape("codes", operands.codes, w.count, blocks * 4 * options.bits, rows);
  require_dtype("scales", operands.scales, {DType::kBF16});
  require_shape("scales", operands.scales, w.count, blocks, rows);

  const int64_t tiles = ceil_div(rows, kEncodedRows);
  parallel_for(pool, pool.threads, w.count * tiles, [&](int64_t task, int64_t) {
    const int64_t index = task / tiles, first_row = task % tiles * kEncodedRows;
    Encoding encoding;
    encoding.w = w.matrix(index);
    encoding.dtype = w.dtype;
    encoding.outputs = outputs;
    encoding.inputs = inputs;
    encoding.output_stride = inputs_first ? 1 : inputs;
    encoding.input_stride = inputs_first ? outputs : 1;
    encoding.signs = operands.signs.matrix<const float>(0);
    encoding.magnitudes = operands.magnitudes.matrix<const float>(index);
    encoding.starts = operands.starts.matrix<const float>(index);
    encoding.start_count = operands.starts.width;
    encoding.bits = static_cast<int>(options.bits);
    encoding.rows = rows;
    encoding.codes = operands.codes.matrix<uint32_t>(index);
    encoding.scales = operands.scales.matrix<uint16_t>(index);
    kernels.encode_rows(encoding, first_row, std::min<int64_t>(kEncodedRows, rows - first_row));
  });
}

}  // namespace gizquant
