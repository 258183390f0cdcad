#include "weight.h"

#include <numeric>

#include "scalars.h"

namespace gizquant {
namespace {

void check_scale_array(const Matrices& scale_array, int64_t count, int64_t rows, int64_t columns) {
  if (scale_array.empty()) return;
  scale_array.require(
      {DType::kF32, DType::kBF16, DType::kF16, DType::kE4M3, DType::kS8, DType::kU8});
  scale_array.require(scale_array.dtype, count, scale_array.height, rows);
  require(columns % scale_array.height == 0,
          "the groups of a scale or an offset must divide the inputs");
}

void check_subs(const WeightStack& stack, int64_t count, int64_t rows, int64_t columns) {
  const Matrices &subs = stack.subs, &layout = stack.sub_layout;
  subs.require({DType::kU16, DType::kU32});
  subs.require(subs.dtype, count, subs.height, rows);
  layout.require(DType::kS32, stack.offsets.empty() ? 1 : 2, layout.height, 4);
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

// Whether a piece of a sub-scale lies in this byte of the word, as `first` does in byte 0.
bool is_in_byte(int byte, SubField::Bits bits, SubField::Bits first) {
  const bool is_in_place = bits.position == first.position + 8 * byte;
  return bits.width == first.width &&
         (!bits.width || (is_in_place && first.position % 32 + first.width <= 8));
}

bool has_subs_in_bytes(const Weight& weight, const ScaleArray& scale_array) {
  if (weight.subs.dtype != DType::kU32 || scale_array.dtype != DType::kF16) return false;
  if (scale_array.parts << scale_array.segment_bits != scale_array.group_size) return false;
  for (int64_t part = 0; part < scale_array.parts; ++part) {
    const SubField &field = scale_array.sub_fields[part], &first = (&field)[-(part % 4)];
    const int64_t values = int64_t{1} << (field.low.width + field.high.width);
    const bool are_int8 =
        weight.sub_flip < values && weight.sub_zero <= 128 && values - weight.sub_zero <= 128;
    if (!are_int8 || !is_in_byte(part % 4, field.low, first.low) ||
        !is_in_byte(part % 4, field.high, first.high)) {
      return false;
    }
  }
  return true;
}

void read_table(const WeightStack& stack, int64_t index, float* levels) {
  const Matrices& table = stack.table;
  for (int64_t code = 0; code < table.width; ++code) {
    const float level = table.dtype == DType::kF32
                            ? table.matrix<const float>(index)[code]
                            : from_bfloat16(table.matrix<const uint16_t>(index)[code]);
    levels[code] = level - stack.centre;
    if (stack.mirrored) levels[table.width + code] = -level - stack.centre;
  }
}

}  // namespace

bool WeightStack::has_groups_of(const WeightStack& other) const {
  return scales.height == other.scales.height && offsets.height == other.offsets.height &&
         zero_points.height == other.zero_points.height &&
         multipliers.height == other.multipliers.height && subs.height == other.subs.height;
}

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
    table.require({DType::kF32, DType::kBF16});
    table.require(table.dtype, table.count == 1 ? 1 : count, 1, int64_t{1} << (bits - mirrored));
  }
  require(!rounds_table || bits <= 4 || (mirrored && bits <= 6), "only a small table is rounded");
  require(!int8_steps || bits <= 4 || rounds_table || level_kind == LevelKind::kIntegers,
          "INT8 products take only small tables and integers");
  codes.require(DType::kU32, count, columns / 32 * bits, rows);
  for (const Matrices* factors : {&scales, &offsets, &zero_points, &multipliers}) {
    check_scale_array(*factors, count, rows, columns);
  }
  require(!rounds_table || scales.height * kBlock == columns, "a rounded table needs whole blocks");
  if (e8m0_scales) scales.require({DType::kU8});
  if (packed_zero_points) zero_points.require({DType::kU8});
  if (!zero_points.empty()) {
    int64_t groups = zero_points.height * (packed_zero_points ? 2 : 1);
    scales.require(scales.dtype, count, groups, rows);
    require(offsets.empty(), "offsets and zero points exclude each other");
  }
  if (centre && !offsets.empty()) {
    scales.require(scales.dtype, count, offsets.height, rows);
  }
  if (!row_scales.empty()) {
    row_scales.require(DType::kF32, count, 1, rows);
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
  if (bits <= 8) {
    read_table(*this, table.count == 1 ? 0 : index, weight.levels.table);
    fill_tables(weight.levels, rounds_table);
  }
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
  weight.has_subs_in_bytes = !subs.empty() && !centre && has_subs_in_bytes(weight, weight.scales) &&
                             (offsets.empty() || has_subs_in_bytes(weight, weight.offsets));
  weight.row_scales = row_scales.empty() ? nullptr : row_scales.matrix<const float>(index);
  return weight;
}

}  // namespace gizquant
