#include "weight.h"

#include <numeric>

namespace gizquant {
namespace {

void check_scale_array(const char* name, const Matrices& scale_array, int64_t count, int64_t rows,
                       int64_t columns) {
  if (scale_array.empty()) return;
  require_dtype(name, scale_array,
                {DType::kF32, DType::kBF16, DType::kF16, DType::kE4M3, DType::kS8, DType::kU8});
  require_shape(name, scale_array, count, scale_array.height, rows);
  require(columns % scale_array.height == 0,
          "the groups of a scale or an offset must divide the inputs");
}

void check_subs(const WeightOperands& operands, int64_t count, int64_t rows, int64_t columns) {
  const Matrices &subs = operands.subs, &layout = operands.sub_layout;
  require_dtype("subs", subs, {DType::kU16, DType::kU32});
  require_shape("subs", subs, count, subs.height, rows);
  require_dtype("sub_layout", layout, {DType::kS32});
  require_shape("sub_layout", layout, operands.offsets.empty() ? 1 : 2, layout.height, 4);
  require(!operands.scales.empty() && !layout.empty() && operands.zero_points.empty(),
          "sub-scales need scales and a layout, and exclude zero points");
  int64_t superblocks = operands.scales.height, inputs = columns / superblocks;
  require(operands.offsets.empty() || operands.offsets.height == superblocks,
          "scales and mins must have the same superblocks");
  require(subs.height % superblocks == 0 && inputs % kBlock == 0 && inputs % layout.height == 0,
          "a superblock must hold whole words of sub-scales, whole blocks and whole groups");
  int64_t word_bits = 8 * size_of(subs.dtype), total_bits = subs.height / superblocks * word_bits;
  const int32_t* numbers = layout.matrix<const int32_t>(0);
  for (int64_t piece = 0; piece < 2 * layout.count * layout.height; ++piece) {
    int64_t position = numbers[2 * piece], width = numbers[2 * piece + 1];
    require(position >= 0 && position < total_bits && width >= 0 && width <= 8 &&
                position % word_bits + width <= word_bits,
            "a piece of a sub-scale must lie within one word of its superblock");
  }
}

ScaleArray scale_array_at(const Matrices& array, int64_t index, int64_t columns,
                          const SubField* sub_fields, int64_t parts, bool packed = false) {
  ScaleArray scale_array;
  if (array.empty()) return scale_array;
  scale_array.data = array.matrix(index);
  scale_array.dtype = array.dtype;
  scale_array.groups = packed ? 2 * array.height : array.height;
  scale_array.group_size = columns / scale_array.groups;
  scale_array.packed = packed;
  scale_array.sub_fields = sub_fields;
  scale_array.parts = parts;
  scale_array.segment_bits =
      __builtin_ctzll(std::gcd<int64_t>(scale_array.group_size / parts, kBlock));
  return scale_array;
}

}  // namespace

void check_weights(const WeightOperands& operands, const WeightOptions& options, int64_t count,
                   int64_t rows, int64_t columns) {
  require(rows > 0 && rows % kRowMultiple == 0, "the rows must be a positive multiple of 16");
  require(columns > 0 && columns % kBlock == 0, "the inputs must be a positive multiple of 128");
  if (options.bits == 16) {
    DType dtype = static_cast<DType>(options.float_codes);
    require(dtype == DType::kBF16 || dtype == DType::kF16, "16-bit codes are bfloat16 or float16");
  } else {
    require(options.bits >= 1 && options.bits <= 8, "a code has 1 to 8 bits, or 16");
    require_dtype("levels", operands.levels, {DType::kF32});
    require_shape("levels", operands.levels, count, 1, int64_t{1} << options.bits);
  }
  require_dtype("codes", operands.codes, {DType::kU32});
  require_shape("codes", operands.codes, count, columns / 32 * options.bits, rows);
  check_scale_array("scales", operands.scales, count, rows, columns);
  check_scale_array("offsets", operands.offsets, count, rows, columns);
  check_scale_array("zero_points", operands.zero_points, count, rows, columns);
  check_scale_array("multipliers", operands.multipliers, count, rows, columns);
  if (options.e8m0_scales) require_dtype("scales", operands.scales, {DType::kU8});
  if (options.packed_zero_points) require_dtype("zero_points", operands.zero_points, {DType::kU8});
  if (!operands.zero_points.empty()) {
    int64_t groups = operands.zero_points.height * (options.packed_zero_points ? 2 : 1);
    require_shape("scales", operands.scales, count, groups, rows);
    require(operands.offsets.empty(), "offsets and zero points exclude each other");
  }
  if (options.centre && !operands.offsets.empty()) {
    require_shape("scales", operands.scales, count, operands.offsets.height, rows);
  }
  if (!operands.row_scales.empty()) {
    require_dtype("row_scales", operands.row_scales, {DType::kF32});
    require_shape("row_scales", operands.row_scales, count, 1, rows);
  }
  if (!operands.subs.empty()) check_subs(operands, count, rows, columns);
}

Weight weight_at(const WeightOperands& operands, const WeightOptions& options, int64_t index) {
  Weight weight;
  weight.rows = operands.codes.width;
  weight.columns = operands.codes.height / options.bits * 32;
  weight.codes = operands.codes.matrix<const uint32_t>(index);
  weight.options = options;
  if (options.bits == 16) {
    bool half = static_cast<DType>(options.float_codes) == DType::kF16;
    weight.levels = levels_from_floats(half ? Decoding::kF16 : Decoding::kBF16);
  } else {
    const float* table = operands.levels.matrix<const float>(index);
    weight.levels = levels_from_table(static_cast<int>(options.bits), table);
  }
  const SubField *scale_fields = nullptr, *min_fields = nullptr;
  int64_t parts = 1;
  if (!operands.subs.empty()) {
    parts = operands.sub_layout.height;
    scale_fields = operands.sub_layout.matrix<const SubField>(0);
    min_fields = scale_fields + parts;
    weight.subs.data = operands.subs.matrix(index);
    weight.subs.dtype = operands.subs.dtype;
    weight.subs.groups = operands.subs.height;
  }
  weight.scales = scale_array_at(operands.scales, index, weight.columns, scale_fields, parts);
  weight.offsets = scale_array_at(operands.offsets, index, weight.columns, min_fields, parts);
  weight.zero_points = scale_array_at(operands.zero_points, index, weight.columns, nullptr, 1,
                                      options.packed_zero_points);
  weight.multipliers = scale_array_at(operands.multipliers, index, weight.columns, nullptr, 1);
  if (options.e8m0_scales) weight.scales.dtype = DType::kE8M0;
  const Matrices& row_scales = operands.row_scales;
  weight.row_scales = row_scales.empty() ? nullptr : row_scales.matrix<const float>(index);
  return weight;
}

}  // namespace gizquant
