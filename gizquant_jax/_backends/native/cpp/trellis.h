// The trellis formats: finding their codes, and multiplying by them. docs/trellis.md has the bytes.
#pragma once

#include <cstdint>

namespace gizquant {

// A ring codes a tile of 16 x 16 weights. It has 8 strands, each of 2 rows x 16 inputs.
constexpr int kTileSize = 16, kRingSize = 256, kStrandsInRing = 8, kStrandSize = 32;
// The words of this many tiles along the inputs are interleaved.
constexpr int kTilesInSpan = 4, kSpan = kTilesInSpan * kTileSize;
constexpr int kWidestTrellis = 8, kLongestWindow = 16;

// The widths and windows of t2 to t6, this library's *own* trellises. Their kernels are compiled
// for each width, while exl3's share a slower one.
constexpr int kNarrowestOwn = 2, kWidestOwn = 6;
constexpr int own_window(int bits) { return bits <= 3 ? 12 : 13; }

// A ring must end in the state in which it starts. The search chooses that state from this many
// weights on each side of the start.
constexpr int kSeam = 32;

// The search for the codes of one ring.
struct Search {
  const float* levels;   // The level of each window, at [oldest code, next state].
  const float* targets;  // [kRingSize]
  int32_t* codes;        // [kRingSize]
  float* costs;          // Scratch: [kRingSize + 1, states]
};

// As `Mixing` in `_formats/trellis_levels.py`.
enum class Mixing { kSignedBytes, kScaledBytes, kHalfFloats };

// The product of some tokens with the levels of one matrix.
struct TrellisProduct {
  const uint32_t* codes;  // [spans, bits, kTilesInSpan, strands]
  int64_t strands, columns;
  int bits, window;
  Mixing mixing;
  uint32_t multiplier, increment;
  int64_t tokens;
  const float* x;  // [tokens, columns]
  float* y;        // [tokens, 2 * strands]
};

// The strands that one task of the product takes. Both numbers are multiples of `kStrandMultiple`.
struct StrandRange {
  int64_t first, count;
  float* sums;    // Scratch: [count, tokens, 2]
  float* inputs;  // Scratch: [tokens, kSpan]
};

constexpr int kStrandMultiple = 16;

}  // namespace gizquant
