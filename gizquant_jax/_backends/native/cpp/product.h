// One product of some tokens with one weight, as the kernels see it.
#pragma once

#include <cstdint>

#include "weight.h"

namespace gizquant {

enum class Route {
  // For one token, each level is multiplied as it is decoded.
  kStreamedFloats,
  kStreamedBytes,
  kStreamedGrid,
  // Otherwise a panel of weights is decoded once, and then serves every token.
  kFloats,
  kBFloat16,
  kBytes,
};

constexpr bool is_streamed(Route route) { return route < Route::kFloats; }
constexpr bool takes_bytes(Route route) {
  return route == Route::kStreamedBytes || route == Route::kBytes;
}

// No format has multipliers at other widths, so `kStreamedFloats` is not compiled for them.
constexpr bool streams_with_multipliers(int bits) { return bits >= 3 && bits <= 6; }

// A float32 of this size has no fraction, so adding and subtracting it rounds to even.
constexpr float kRoundingShift = 3 << 22;

// Activations in the weight's basis. Each array is [blocks, tokens, ...].
struct Activations {
  int64_t tokens;
  // [128], for the routes in float32.
  float* values;
  // [64] pairs of bfloat16, or [32] quads of int8 in `quad_input`'s order, or for `kStreamedGrid`
  // [2, 64] pairs of int16: the high halves of fixed-point numbers, and then the low ones.
  uint32_t* words;
  // [1]: what the whole numbers stand for.
  float* scales;
  // [segments of the scales] for int8, and [2] for fixed point.
  int32_t* integer_sums;
  // [segments of the offsets]
  float* sums;
};

// A word of codes holds four inputs that decode together: a *quad*. A block has 32 of them.
constexpr int kQuads = kBlock / 4;

// The input in byte `byte` of a quad. The halves of such a quad are 64 inputs apart.
constexpr int quad_input(int quad, int byte) { return 2 * quad + byte / 2 + 64 * (byte % 2); }

// An INT8 product sums a quad at once. For groups under 128, quads are therefore regrouped so that
// each four hold 16 neighbouring inputs.
constexpr int regrouped_quad_input(int quad, int byte) {
  return 16 * (quad / 4) + 2 * (quad % 4) + byte / 2 + 8 * (byte % 2);
}

// The length of `Activations::words` for a block of a token.
constexpr int words_in_block(Route route) {
  return takes_bytes(route) ? kQuads : route == Route::kStreamedGrid ? kBlock : kBlock / 2;
}

// The length of `Activations::integer_sums` for a block of a token.
inline int integer_sums_in_block(Route route, const Weight& weight) {
  return route == Route::kStreamedGrid ? 2 : weight.scales.segments();
}

// How many of a fixed-point number's low half make one of its high half.
constexpr float kLowHalfSteps = 1 << 15;

struct Product {
  const Weight& weight;
  Route route;
  Activations x;
  float gain;  // Multiplies the result.
  float* y;    // [tokens, rows]
};

// Scales and offsets are converted to float32 for this many rows of a block at a time.
constexpr int kChunkRows = 256;
// The extra cache line keeps the segments from sharing a cache set.
constexpr int kFactorStride = kChunkRows + 16;

// The scales, offsets or multipliers of a block: [segments, kFactorStride].
struct Factor {
  float* values;  // Null if the weight has none.
  int segment_bits;

  int segments() const { return kBlock >> segment_bits; }
  const float* of_input(int input) const {
    return values + (input >> segment_bits) * kFactorStride;
  }
};

// Where a weight's factors meet its levels, in a product of floats with many tokens.
enum class Scaling {
  kOfSums,    // There is just one scale for a block.
  kOfLevels,  // There is just a scale, which holds for each run of 8 inputs.
  kSeparate,  // In a pass of their own.
};

inline Scaling scaling_of(const Weight& weight) {
  const bool only_scales = !weight.offset_array().present() && !weight.multipliers.present();
  if (!only_scales || weight.scales.segment_bits < 3) return Scaling::kSeparate;
  return weight.scales.segments() == 1 ? Scaling::kOfSums : Scaling::kOfLevels;
}

// What one thread needs for itself.
struct Scratch {
  float* sums;  // [panels of the tile, tokens, rows of a panel]
  Factor scales, offsets, multipliers;
};

// A few vectors of rows of one block, and all that it takes to multiply them.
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
