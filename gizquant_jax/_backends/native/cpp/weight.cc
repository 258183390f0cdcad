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

void check_subs(const WeightStack& stack, int64_t count, int64_t rows, int64_t columns) {
  const Matrices &subs = stack.subs, &layout = stack.sub_layout;
  require_dtype("subs", subs, {DType::kU16, DType::kU32});
  require_shape("subs", subs, count, subs.height, rows);
  require_dtype("sub_layout", layout, {DType::kS32});
  require_shape("sub_layout", layout, stack.offsets.empty() ? 1 : 2, layout.height, 4);
  require(!stack.scales.empty() && !layout.empty() && stack.zero_points.empty(),
          "sub-scales need scales and a layout, and exclude zero points");
  int64_t superblocks = stack.scales.height, inputs = columns / superblocks;
  require(stack.offsets.empty() || stack.offsets.height == superblocks,
          "scales and mins must have the same superblocks");
  require(subs.height % superblocks == 0 && inputs % kBlock == 0 && inputs % layout.height == 0,
          "a superblock must hold whole words of sub-scales, whole blocks and whole groups");
  int64_t word_bits = 8 * size_of(subs.dtype), total_bits = subs.height / superblocks * word_bits;
  const int32_t* numbers = layout.matrix<const int32_t>(0);
  for (int64_t field = 0; field < 2 * layout.count * layout.height; ++field) {
    int64_t position = numbers[2 * field], width = numbers[2 * field + 1];
    require(position >= 0 && position < total_bits && width >= 0 && width <= 8 &&
                position % word_bits + width <= word_bits,
            "the bits of a sub-scale must lie within one word of its superblock");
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

void WeightStack::check(int64_t count, int64_t rows, int64_t columns) const {
  require(rows > 0 && rows % kRowMultiple == 0, "the rows must be a positive multiple of 16");
  require(columns > 0 && columns % kBlock == 0, "the inputs must be a positive multiple of 128");
  if (level_kind == LevelKind::kBF16 || level_kind == LevelKind::kF16) {
    require(bits == 16 && scales.empty() && multipliers.empty(),
            "bfloat16 and float16 codes have 16 bits, and no scales or multipliers");
  } else {
    const bool byte_floats = level_kind == LevelKind::kE4M3 || level_kind == LevelKind::kE5M2;
    require(bits >= (byte_floats ? 8 : 1) && bits <= 8,
            "the codes' width does not suit their kind");
    require_dtype("table", table, {DType::kF32});
    require_shape("table", table, count, 1, int64_t{1} << bits);
  }
  require(!int8_steps || bits <= 4 || level_kind == LevelKind::kIntegers,
          "INT8 products take only small tables and integers");
  require_dtype("codes", codes, {DType::kU32});
  require_shape("codes", codes, count, columns / 32 * bits, rows);
  check_scale_array("scales", scales, count, rows, columns);
  check_scale_array("offsets", offsets, count, rows, columns);
  check_scale_array("zero_points", zero_points, count, rows, columns);
  check_scale_array("multipliers", multipliers, count, rows, columns);
  if (e8m0_scales) require_dtype("scales", scales, {DType::kU8});
  if (packed_zero_points) require_dtype("zero_points", zero_points, {DType::kU8});
  if (!zero_points.empty()) {
    int64_t groups = zero_points.height * (packed_zero_points ? 2 : 1);
    require_shape("scales", scales, count, groups, rows);
    require(offsets.empty(), "offsets and zero points exclude each other");
  }
  if (centre && !offsets.empty()) {
    require_shape("scales", scales, count, offsets.height, rows);
  }
  if (!row_scales.empty()) {
    require_dtype("row_scales", row_scales, {DType::kF32});
    require_shape("row_scales", row_scales, count, 1, rows);
  }
  if (!subs.empty()) check_subs(*this, count, rows, columns);
}

Weight WeightStack::at(int64_t index) const {
  Weight weight{};
  weight.rows = codes.width;
  weight.columns = codes.height / bits * 32;
  weight.codes = codes.matrix<const uint32_t>(index);
  weight.levels.bits = static_cast<int>(bits);
  weight.levels.kind = level_kind;
  weight.levels.flip = static_cast<int>(flip);
  weight.levels.lowest = static_cast<int>(lowest);
  weight.levels.int8_unit = int8_steps ? 1.0f / int8_steps : 0;
  if (bits <= 8) fill_tables(weight.levels, table.matrix<const float>(index));
  weight.centre = centre;
  weight.sub_flip = sub_flip;
  weight.sub_zero = sub_zero;
  const SubField *scale_fields = nullptr, *min_fields = nullptr;
  int64_t parts = 1;
  if (!subs.empty()) {
    parts = sub_layout.height;
    scale_fields = sub_layout.matrix<const SubField>(0);
    min_fields = scale_fields + parts;
    weight.subs.data = subs.matrix(index);
    weight.subs.dtype = subs.dtype;
    weight.subs.groups = subs.height;
  }
  weight.scales = scale_array_at(scales, index, weight.columns, scale_fields, parts);
  weight.offsets = scale_array_at(offsets, index, weight.columns, min_fields, parts);
  weight.zero_points =
      scale_array_at(zero_points, index, weight.columns, nullptr, 1, packed_zero_points);
  weight.multipliers = scale_array_at(multipliers, index, weight.columns, nullptr, 1);
  if (e8m0_scales) weight.scales.dtype = DType::kE8M0;
  weight.row_scales = row_scales.empty() ? nullptr : row_scales.matrix<const float>(index);
  return weight;
}

}  // namespace gizquant
