// A code's *level* is the number that it stands for before it is scaled.
#pragma once

#include <cstdint>

namespace gizquant {

// Python takes this from the format's `Decoding` record. It decides which decoder runs.
enum class LevelKind {
  kIntegers,           // Consecutive whole numbers that fit in an int8.
  kE4M3,               // In these four, a code is the bits of a float.
  kE5M2,               //
  kBF16,               //
  kF16,                //
  kBF16Table,          // Each level is a bfloat16.
  kMirroredBF16Table,  // Likewise, and a code's top bit is its level's sign.
  kTable,              // Any float32 numbers.
};

// Infinity, NaN and the subnormals of an 8-bit float do not widen by a shift. These *exceptions*
// all lie among 16 magnitudes: this many of the largest, and then, wrapping around, the smallest.
constexpr int kExceptionsAtTop = 4;

// Levels are *small* if the numbers that INT8 products multiply by lie from -64 to 63. This makes
// them unsigned.
constexpr int kSmallLevelsBias = 64;

struct Levels {
  int bits;
  LevelKind kind;
  // For `kIntegers`, a level is `(code ^ flip) + lowest`.
  int flip, lowest;
  // INT8 products multiply by `level / int8_unit`. It is 0 if those are not all int8 numbers.
  float int8_unit;

  // `fill_tables` sets the rest.

  bool are_small;
  float gain = 1;  // What a level of 1 stands for, if the table was rounded to INT8.
  alignas(64) float table[256];
  // Tables for byte shuffles. Up to 4 bits, `byte_tables[n]` has byte n of each float32 level.
  // For wider mirrored codes, each two have the low and the high bytes of 16 bfloat16 magnitudes,
  // XORed with those of the 16 before. For 8-bit floats, the first two have the low and the high
  // bytes that an exception must be XORed with.
  alignas(16) uint8_t byte_tables[16][16];
  // The numbers that INT8 products multiply by: up to 4 bits, or the magnitudes of wider codes.
  alignas(16) uint8_t int8_table[32];
  // An 8-bit float's magnitude is the bfloat16 `(magnitude << float_shift) + (float_bias << 8)`.
  int float_shift, float_bias;
};

// Completes the levels, whose `table` has been set for each of the `2 ** bits` codes, up to 8 bits.
// `rounds_to_int8` does as `with_int8_codebook` in `_formats/activations.py`.
void fill_tables(Levels& levels, bool rounds_to_int8);

}  // namespace gizquant
