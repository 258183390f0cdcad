#include "levels.h"

#include <algorithm>
#include <cfloat>

#include "scalars.h"

namespace gizquant {
namespace {

void round_to_int8(Levels& levels) {
  float *const first = levels.table, *const end = first + (1 << levels.bits), largest = 0;
  for (float* level = first; level < end; ++level) largest = std::max(largest, std::abs(*level));
  const float step = levels.gain = std::max(largest / (levels.bits <= 4 ? 63 : 127), FLT_MIN);
  for (float* level = first; level < end; ++level) {
    if (!std::isfinite(*level)) levels.gain = NAN;
    *level = std::isfinite(*level) ? nearest_whole(*level / step) : 0;
  }
}

void fill_small_tables(Levels& levels) {
  for (int code = 0; code < 16; ++code) {
    const float level = levels.table[code];
    for (int byte = 0; byte < 4; ++byte) {
      levels.byte_tables[byte][code] = static_cast<uint8_t>(bits_of(level) >> 8 * byte);
    }
    if (levels.int8_unit) levels.int8_table[code] = static_cast<int8_t>(level / levels.int8_unit);
  }
}

void fill_exceptions(Levels& levels, int mantissa_bits) {
  const int exponent_bias = (1 << (6 - mantissa_bits)) - 1;
  levels.float_shift = 7 - mantissa_bits;
  levels.float_bias = (127 - exponent_bias) / 2;
  for (int index = 0; index < 16; ++index) {
    const int magnitude = (128 - kExceptionsAtTop + index) % 128;
    const uint32_t shifted = (magnitude << levels.float_shift) + (levels.float_bias << 8);
    const uint32_t change = shifted ^ bits_of(levels.table[magnitude]) >> 16;
    levels.byte_tables[0][index] = static_cast<uint8_t>(change);
    levels.byte_tables[1][index] = static_cast<uint8_t>(change >> 8);
  }
}

void fill_mirrored_tables(Levels& levels) {
  for (int code = 0; code < 1 << (levels.bits - 1); ++code) {
    uint32_t magnitude = bits_of(levels.table[code]);
    uint32_t change = code < 16 ? magnitude : magnitude ^ bits_of(levels.table[code - 16]);
    levels.byte_tables[code / 16 * 2][code % 16] = static_cast<uint8_t>(change >> 16);
    levels.byte_tables[code / 16 * 2 + 1][code % 16] = static_cast<uint8_t>(change >> 24);
  }
}

}  // namespace

void fill_tables(Levels& levels, bool rounds_to_int8) {
  if (rounds_to_int8) round_to_int8(levels);
  const auto is_small = [&](float level) {
    return -64 * levels.int8_unit <= level && level <= 63 * levels.int8_unit;
  };
  levels.are_small = std::all_of(levels.table, levels.table + (1 << levels.bits), is_small);
  if (levels.bits <= 4) return fill_small_tables(levels);
  if (levels.kind == LevelKind::kE4M3) fill_exceptions(levels, 3);
  if (levels.kind == LevelKind::kE5M2) fill_exceptions(levels, 2);
  if (levels.kind == LevelKind::kMirroredBF16Table) fill_mirrored_tables(levels);
  for (int code = 0; rounds_to_int8 && code < 1 << (levels.bits - 1); ++code) {
    levels.int8_table[code] = static_cast<int8_t>(levels.table[code]);
  }
}

}  // namespace gizquant
