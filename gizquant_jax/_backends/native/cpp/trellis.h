// The trellis formats: finding their codes, and multiplying by them. docs/trellis.md has the bytes.
#pragma once

#include <cstdint>

#include "call.h"

namespace gizquant {

// A ring codes a tile of 16 x 16 weights. It has 8 strands, each of 2 rows x 16 inputs.
constexpr int kTileSize = 16, kRingSize = 256, kStrandsInRing = 8, kStrandSize = 32;
// The words of this many tiles along the inputs are interleaved.
constexpr int kTilesInSpan = 4, kSpan = kTilesInSpan * kTileSize;
constexpr int kWidestTrellis = 8, kLongestWindow = 16;

// The widths and windows of t2 to t6, which have kernels of their own.
constexpr int kNarrowestOwn = 2, kWidestOwn = 6;
constexpr int own_window(int bits) { return bits <= 3 ? 12 : 13; }

// The places on each side of a ring's start that decide the state in which it closes.
constexpr int kSeam = 32;

// The search for the codes of one ring.
struct Search {
  const float* levels;   // Of each window, at [oldest code, next state].
  const float* targets;  // [kRingSize]
  int32_t* codes;        // [kRingSize]
  float* costs;          // Scratch: [kRingSize + 1, states]
};

// As `Mixing` in `_formats/trellis.py`.
enum class Mixing : int64_t { kSignedBytes, kScaledBytes, kHalfFloats };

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

// A task of the product. Both numbers are multiples of `kStrandMultiple`.
struct StrandRange {
  int64_t first, count;
  float* sums;    // Scratch: [count, tokens, 2]
  float* inputs;  // Scratch: [tokens, kSpan]
};

constexpr int kStrandMultiple = 16;

struct TrellisKernels {
  void (*search)(const Search&, int bits);
  void (*multiply)(const TrellisProduct&, const StrandRange&);
};

// Those for the same instruction set as `kernels`.
TrellisKernels trellis_kernels(const Kernels& kernels);

// These throw `std::invalid_argument` if the call's parts do not fit together.

// Operands: float32 targets [1, rings, 256], and levels as `Search` has them. Result: int32 codes,
// in the shape of the targets. Option: bits.
void call_viterbi(const Kernels& kernels, const ThreadPool& pool, const Call& call);
// Operands: float32 x [stack, tokens, columns], and uint32 codes [stack, words, strands]. Result:
// float32 [stack, tokens, rows]. Options: bits, window, mixing, multiplier and increment.
void call_trellis_linear(const Kernels& kernels, const ThreadPool& pool, const Call& call);

}  // namespace gizquant
