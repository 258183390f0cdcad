// One product of some tokens with one weight, as the kernels see it.
#pragma once

#include <cstdint>

#include "scalars.h"
#include "weight.h"

namespace gizquant {

// Which kernel computes the product.
enum class Route {
  // A GEMV has one token, and multiplies each level while it is still in a register.
  kGemvFloat32,
  kGemvInt8,
  kGemvGroupedInt8,
  kGemvW4,
  // A GEMM decodes a panel of weights into the cache, and then multiplies every token by it.
  kGemmFloat32,
  kGemmBFloat16,
  kGemmInt8,
};

constexpr bool is_gemv(Route route) { return route < Route::kGemmFloat32; }
constexpr bool is_int8(Route route) {
  return route == Route::kGemvInt8 || route == Route::kGemvGroupedInt8 || route == Route::kGemmInt8;
}

// Only w3 to w6 have multipliers, so the GEMV that applies them is compiled for no other width.
constexpr bool gemv_takes_multipliers(int bits) { return bits >= 3 && bits <= 6; }

// Whether `gemv_grouped_int8.h` sums products with these levels in 16 bits.
inline bool has_narrow_codes(const Levels& levels) {
  return levels.kind == LevelKind::kIntegers && levels.bits >= 2 && levels.bits <= 6;
}

// The levels for which `gemv_grouped_int8.h` is compiled.
inline bool has_grouped_gemv(const Levels& levels) {
  return has_narrow_codes(levels) || levels.bits == 4 || levels.bits == 8;
}

// Whether that GEMV reads the weight's sub-scales itself. It is compiled for the groups that GGUF's
// K types have at each width.
inline bool gemv_reads_subs(const Weight& weight) {
  const int segment_bits = weight.levels.bits == 4 || weight.levels.bits == 5 ? 5 : 4;
  return weight.has_subs_in_bytes && has_narrow_codes(weight.levels) &&
         weight.scales.segment_bits == segment_bits;
}

// Activations in the weight's basis. Each array is [blocks, tokens, ...].
struct Activations {
  int64_t tokens;
  // [128], for the routes in float32.
  float* values;
  // The inputs of the other routes:
  //   bfloat16   [64] pairs
  //   INT8       [32] quads, in the order of `quad_input` or `regrouped_quad_input`
  //   `kGemvW4`  [2, 64] pairs of int16: the high halves of fixed-point numbers, then the low ones
  uint32_t* words;
  // The scales of the fixed-point numbers, or of the INT8 ones in each segment of the scales.
  float* scales;
  // The sums of those numbers, which cancel a bias that makes the weights unsigned. There is one
  // for each segment of the scales, or for each half of the fixed-point numbers.
  int32_t* integer_sums;
  // The sum of the inputs in each segment of the offsets, where `add_offsets` needs it.
  float* sums;
  // [tokens], for all blocks: what undoes `factor_into_range` in a token's results.
  float* restoring_factors;
};

// A *quad* is four inputs whose codes lie at the same bits of a word's four bytes, so that they are
// decoded together. A block has 32 of them.
constexpr int kQuads = kBlock / 4;

// The input in byte `byte` of a quad. Quad 0 has the inputs 0, 64, 1 and 65.
constexpr int quad_input(int quad, int byte) { return 2 * quad + byte / 2 + 64 * (byte % 2); }

// An INT8 instruction sums a whole quad, whose inputs must therefore share a scale. In a GEMM with
// groups under 128, bytes are exchanged between quads, so that each four hold 16 neighbouring
// inputs.
constexpr int regrouped_quad_input(int quad, int byte) {
  return 16 * (quad / 4) + 2 * (quad % 4) + byte / 2 + 8 * (byte % 2);
}

// The length of `Activations::words` for a block of a token.
constexpr int words_in_block(Route route) {
  return is_int8(route) ? kQuads : route == Route::kGemvW4 ? kBlock : kBlock / 2;
}

// The length of `Activations::scales` for a block of a token.
inline int scales_in_block(Route route, const Weight& weight) {
  return route == Route::kGemvW4 ? 1 : weight.scales.segments();
}

// The length of `Activations::integer_sums` for a block of a token.
inline int integer_sums_in_block(Route route, const Weight& weight) {
  return route == Route::kGemvW4 ? 2 : weight.scales.segments();
}

// A fixed-point number is `high + low / kLowHalfSteps`.
constexpr float kLowHalfSteps = 1 << 15;

struct Product {
  const Weight& weight;
  Route route;
  Activations x;
  float* y;  // [tokens, rows]
};

// The part of a product that one thread takes at a time: some rows of some blocks.
struct Tile {
  int64_t first_row, rows, first_block, end_block;
  float* y;  // [tokens, all rows]: where the sums over those blocks go.
};

// A *chunk* is at most this many rows of one block. Its factors are converted to float32 together.
constexpr int kChunkRows = 2048;
// Only the INT8 GEMVs gain from such long chunks. The other routes have more to keep in the cache.
constexpr int kShortChunkRows = 256;
constexpr int kWidenedStride = kShortChunkRows + 16;
// The distance between two segments of a chunk's factors. The extra cache line keeps them from all
// falling in one cache set.
constexpr int kFactorStride = kChunkRows + 16;

// The scales, offsets or multipliers of a chunk, in float32: [segments, kFactorStride].
struct Factor {
  float* values;  // Null if the weight has none.
  int segment_bits;

  int segments() const { return kBlock >> segment_bits; }
  const float* of_input(int input) const {
    return values + (input >> segment_bits) * kFactorStride;
  }
};

// At which step a float GEMM applies the weight's factors.
enum class Scaling {
  kOfSums,    // To a block's sums, if its only factor is one scale.
  kOfLevels,  // While it decodes, if it has only scales, each for 8 inputs or more.
  kSeparate,  // In a second pass over the decoded panel.
};

inline Scaling scaling_of(const Weight& weight) {
  const bool only_scales = !weight.offset_array().present() && !weight.multipliers.present();
  if (!only_scales || weight.scales.segment_bits < 3) return Scaling::kSeparate;
  return weight.scales.segments() == 1 ? Scaling::kOfSums : Scaling::kOfLevels;
}

// The memory that one thread works in.
struct Scratch {
  float* sums;  // [panels of the tile, tokens, rows of a panel]
  Factor scales, offsets, multipliers;
};

// A *panel* is the 16 or 32 rows of a chunk whose sums a kernel keeps in registers together.
struct Panel {
  const uint32_t* codes;
  int64_t word_stride;
  int first_row, rows_left;  // Within its chunk.
  const Levels* levels;
  Scaling scaling;
  Factor scales, offsets, multipliers;
  Activations x;  // Of this block.
  float* sums;    // [tokens, rows of a panel]
};

}  // namespace gizquant
