// A packed matrix, in terms that serve every format. A weight is
//
//     (level * scale + offset) * row_scale
//
// If there are multipliers, as in W4, the level is first multiplied by one and rounded to INT8.
// Scales, offsets and multipliers are together called *factors*.
#pragma once

#include <cstdint>

#include "call.h"
#include "levels.h"

namespace gizquant {

// Where the low and the high bits of a sub-scale lie among the words of its superblock.
struct SubField {
  struct Bits {
    int32_t position, width;
  } low, high;
};

// An array [groups, rows] of factors.
struct ScaleArray {
  const char* data = nullptr;
  DType dtype = DType::kF32;
  int64_t groups = 1;
  int64_t group_size = 0;
  bool packed = false;  // Whether two groups share each byte.
  // If this is set, each group is a superblock, and each of its parts has a sub-scale.
  const SubField* sub_fields = nullptr;
  int64_t parts = 1;

  // A block is cut into *segments* of `2 ** segment_bits` inputs, none of which crosses a group.
  int segment_bits = 7;

  bool present() const { return data != nullptr; }
  int segments() const { return kBlock >> segment_bits; }
};

struct Weight {
  int64_t rows, columns;
  const uint32_t* codes;
  Levels levels;
  ScaleArray scales, offsets, zero_points, multipliers, subs;
  const float* row_scales;             // Null if there are none.
  int64_t centre, sub_flip, sub_zero;  // As in `WeightStack`.
  // Whether each four neighbouring sub-scales are int8 numbers that lie at the same bits of a
  // word's four bytes, and multiply a float16. The same then holds for any sub-mins.
  bool has_subs_in_bytes;

  // The array that the offsets are read or computed from.
  const ScaleArray& offset_array() const { return zero_points.present() ? zero_points : offsets; }
};

// The arguments of a call that describe its weights. Each array but `sub_layout` is a list, and has
// one matrix for each weight. A format leaves out the arrays that it lacks.
struct WeightStack {
  const Call& call;
  int64_t part;  // Which of the lists' arrays these are.

  int64_t bits = call.number("bits");
  // uint32 [words, rows]. `packing.py` gives the order of the codes.
  Matrices codes = call.array("codes", part);

  // These are as in `Levels`. `table` is float32 or bfloat16 [1, 2 ** bits], or half as long if it
  // is mirrored. One table may serve a whole stack, and 16-bit codes have none.
  LevelKind level_kind = call.choice<LevelKind>(
      "level_kind", {"integers", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16",
                     "bfloat16_table", "mirrored_bfloat16_table", "table"});
  int64_t flip = call.number("flip"), lowest = call.number("lowest");
  int64_t int8_steps = call.number("int8_steps");  // `1 / int8_unit`, or 0.
  bool rounds_table = call.number("rounds_table");
  bool mirrored = call.number("mirrored");
  Matrices table = call.array("table", part);

  // These four are [groups, rows].
  Matrices scales = call.array("scales", part);
  Matrices offsets = call.array("offsets", part);
  Matrices zero_points = call.array("zero_points", part);
  Matrices multipliers = call.array("multipliers", part);
  Matrices row_scales = call.array("row_scales", part);  // float32 [1, rows]
  // This is subtracted from the table's levels. To make up for it, an offset is
  // `offsets + centre * scale`, or else `(centre - zero_points) * scale`.
  int64_t centre = call.number("centre");
  // Whether the scales' bytes are exponents.
  bool e8m0_scales = call.number("e8m0_scales");
  // Whether a byte has two zero points, the even group's in its low half.
  bool packed_zero_points = call.number("packed_zero_points");

  // GGUF's sub-scales, [superblocks * words, rows]. One is `(its bits ^ sub_flip) - sub_zero`.
  Matrices subs = call.array("subs", part);
  int64_t sub_flip = call.number("sub_flip"), sub_zero = call.number("sub_zero");
  // int32 [1 or 2, groups, 4]: a `SubField` for each scale, and then for each min.
  Matrices sub_layout = call.array("sub_layout");

  // Throws unless the arguments make up `count` weights of this size.
  void check(int64_t count, int64_t rows, int64_t columns) const;
  // Whether one preparation of the activations suits both stacks.
  bool has_groups_of(const WeightStack& other) const;
  // One weight of a stack that has passed `check`.
  Weight at(int64_t index) const;
};

}  // namespace gizquant
