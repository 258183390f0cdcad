// A packed matrix, in terms that serve every format. A weight is
//
//     (level * scale + offset) * row_scale
//
// where the level is first multiplied and rounded to INT8 if there are multipliers.
#pragma once

#include <cstdint>

#include "levels.h"
#include "matrices.h"

namespace gizquant {

// Each of these has one matrix for each weight of a stack, but for `sub_layout`.
struct WeightOperands {
  Matrices codes;        // uint32 [words, rows]. `packing.py` gives their order.
  Matrices levels;       // float32 [1, 2 ** bits], or empty if codes are floats.
  Matrices scales;       // These four are [groups, rows], or empty.
  Matrices offsets;      // These gain `centre * scale`.
  Matrices zero_points;  // An offset is then `(centre - zero_point) * scale`.
  Matrices multipliers;  //
  Matrices row_scales;   // float32 [1, rows], or empty.
  Matrices subs;         // GGUF's sub-scales: [superblocks * words, rows], or empty.
  Matrices sub_layout;   // int32 [1 or 2, groups, 4]: a `SubField` for each scale, then each min.
};

struct WeightOptions {
  int64_t bits;
  int64_t float_codes;         // For 16 bits, the `DType` of the codes.
  int64_t centre;              // What has been subtracted from the levels.
  int64_t sub_flip, sub_zero;  // A sub-scale is `(field ^ sub_flip) - sub_zero`.
  int64_t e8m0_scales;         // Whether the scales' bytes are exponents.
  int64_t packed_zero_points;  // Whether a byte has two, the even group's in its low half.
};

// Where the low and the high bits of a sub-scale lie among the words of its superblock.
struct SubField {
  struct {
    int32_t position, width;
  } low, high;
};

// An array [groups, rows] beside the codes.
struct ScaleArray {
  const char* data = nullptr;
  DType dtype = DType::kF32;
  int64_t groups = 1;
  int64_t group_size = 0;
  bool packed = false;  // Whether two groups share each byte.
  // If set, each group is a superblock, and each of its parts has a sub-scale.
  const SubField* sub_fields = nullptr;
  int64_t parts = 1;

  // The neighbouring inputs of a block that surely share a value are `2 ** segment_bits`.
  int segment_bits = 7;

  bool present() const { return data != nullptr; }
  int segments() const { return kBlock >> segment_bits; }
};

struct Weight {
  int64_t rows, columns;
  const uint32_t* codes;
  Levels levels;
  ScaleArray scales, offsets, zero_points, multipliers, subs;
  const float* row_scales;  // Null if there are none.
  WeightOptions options;

  // The array that tells whether and how often the offset changes.
  const ScaleArray& offset_array() const { return zero_points.present() ? zero_points : offsets; }
};

// Throws unless the operands make up `count` weights of this size.
void check_weights(const WeightOperands& operands, const WeightOptions& options, int64_t count,
                   int64_t rows, int64_t columns);

// One weight of a stack that has passed `check_weights`.
Weight weight_at(const WeightOperands& operands, const WeightOptions& options, int64_t index);

}  // namespace gizquant
