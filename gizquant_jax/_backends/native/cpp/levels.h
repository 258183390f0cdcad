// What a code stands for before it is scaled, and the cheapest exact way to find that.
#pragma once

#include <cstdint>

namespace gizquant {

// For codes of up to 8 bits this follows from the table's values, never from the format's name.
enum class Decoding {
  kSmallBF16Table,  // At most 16 levels, each a bfloat16.
  kSmallTable,      // At most 16 levels.
  kInteger,         // Consecutive whole numbers that fit in an int8.
  kByteFloat,       // Floats of 8 bits.
  kMirroredTable,   // bfloat16 magnitudes, with the code's top bit for a sign.
  kGather,          // Any other table.
  kBF16,            // The code is itself a float.
  kF16,
};

// An 8-bit float's 16 exceptions start this far below its last magnitude, and wrap around to zero.
// So they include infinity, NaN and the subnormals.
constexpr int kExceptionsAtTop = 4;

struct Levels {
  int bits;
  Decoding decoding;
  alignas(64) float table[256];
  bool finite;

  // Tables for byte shuffles. A small table has byte n of each float32 level in `byte_tables[n]`.
  // A mirrored one has the low and the high bytes of each 16 bfloat16 magnitudes in turn, each
  // XORed with those of the 16 before.
  alignas(16) uint8_t byte_tables[16][16];

  // For `kByteFloat`, a magnitude's bfloat16 is `(magnitude << float_shift) + (float_bias << 8)`.
  // The exceptions are XORed with a low and a high byte from the first two `byte_tables`.
  int float_shift, float_bias;

  // Whether INT8 products can take the levels: then they are `int8_table`, or else `kInteger`.
  // Only 8-bit codes then reach -128.
  bool fit_int8;
  alignas(16) uint8_t int8_table[16];
  float int8_unit = 1;  // The level that 1 stands for there.

  // Whether a level is `(code ^ flip) + lowest`, as it always is for `kInteger`.
  bool consecutive;
  int flip, lowest;
};

// `table` has the level of each of the `2 ** bits` codes.
Levels levels_from_table(int bits, const float* table);

Levels levels_from_floats(Decoding decoding);

}  // namespace gizquant
