#include "levels.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace gizquant {
namespace {

constexpr uint32_t kSign = 0x80000000;

uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

bool is_bfloat16(float value) { return (bits_of(value) & 0xFFFF) == 0; }

bool is_int8(float value) {
  return value >= -128 && value <= 127 && value == static_cast<float>(static_cast<int>(value));
}

void use_small_table(Levels& levels) {
  const float* table = levels.table;
  bool all_bfloat16 = std::all_of(table, table + 16, is_bfloat16);
  levels.decoding = all_bfloat16 ? Decoding::kSmallBF16Table : Decoding::kSmallTable;
  levels.int8_unit = std::all_of(table, table + 16, is_int8) ? 1 : 0.5f;  // E2M1 has halves.
  levels.fit_int8 = std::all_of(table, table + 16,
                                [&](float level) { return is_int8(level / levels.int8_unit); });
  for (int code = 0; code < 16; ++code) {
    for (int byte = 0; byte < 4; ++byte) {
      levels.byte_tables[byte][code] = static_cast<uint8_t>(bits_of(table[code]) >> 8 * byte);
    }
    if (levels.fit_int8)
      levels.int8_table[code] = static_cast<int8_t>(table[code] / levels.int8_unit);
  }
}

bool find_consecutive(Levels& levels, int count) {
  const float* table = levels.table;
  if (!std::all_of(table, table + count, is_int8)) return false;
  levels.flip = static_cast<int>(std::min_element(table, table + count) - table);
  levels.lowest = static_cast<int>(table[levels.flip]);
  for (int code = 0; code < count; ++code) {
    if (static_cast<int>(table[code]) != (code ^ levels.flip) + levels.lowest) return false;
  }
  return true;
}

bool is_mirrored_bfloat16(const float* table, int count) {
  for (int code = 0; code < count / 2; ++code) {
    bool mirrored = bits_of(table[code + count / 2]) == (bits_of(table[code]) ^ kSign);
    if (!mirrored || !is_bfloat16(table[code])) return false;
  }
  return true;
}

// For a mirrored table of 256.
bool try_byte_float(Levels& levels, int mantissa_bits) {
  const int exponent_bias = (1 << (6 - mantissa_bits)) - 1;
  levels.float_shift = 7 - mantissa_bits;
  levels.float_bias = (127 - exponent_bias) / 2;
  for (int magnitude = 0; magnitude < 128; ++magnitude) {
    const uint32_t regular = (magnitude << levels.float_shift) + (levels.float_bias << 8);
    const uint32_t change = regular ^ bits_of(levels.table[magnitude]) >> 16;
    const int place = (magnitude + kExceptionsAtTop) % 128;
    if (place < 16) {
      levels.byte_tables[0][place] = static_cast<uint8_t>(change);
      levels.byte_tables[1][place] = static_cast<uint8_t>(change >> 8);
    } else if (change) {
      return false;
    }
  }
  return true;
}

void use_mirrored_table(Levels& levels, int count) {
  const float* table = levels.table;
  for (int code = 0; code < count / 2; ++code) {
    uint32_t magnitude = bits_of(table[code]);
    uint32_t change = code < 16 ? magnitude : magnitude ^ bits_of(table[code - 16]);
    levels.byte_tables[code / 16 * 2][code % 16] = static_cast<uint8_t>(change >> 16);
    levels.byte_tables[code / 16 * 2 + 1][code % 16] = static_cast<uint8_t>(change >> 24);
  }
  levels.decoding = Decoding::kMirroredTable;
}

}  // namespace

Levels levels_from_table(int bits, const float* table) {
  Levels levels{};
  levels.bits = bits;
  int count = 1 << bits;
  std::copy_n(table, count, levels.table);
  levels.finite =
      std::all_of(table, table + count, [](float level) { return std::isfinite(level); });
  levels.consecutive = find_consecutive(levels, count);
  if (bits <= 4) {
    use_small_table(levels);
  } else if (levels.consecutive) {
    levels.decoding = Decoding::kInteger;
    levels.fit_int8 = true;
  } else if (!is_mirrored_bfloat16(table, count)) {
    levels.decoding = Decoding::kGather;
  } else if (bits == 8 && (try_byte_float(levels, 3) || try_byte_float(levels, 2))) {
    levels.decoding = Decoding::kByteFloat;
  } else {
    use_mirrored_table(levels, count);
  }
  if (bits < 8 && std::count(table, table + count, -128 * levels.int8_unit))
    levels.fit_int8 = false;
  return levels;
}

Levels levels_from_floats(Decoding decoding) {
  Levels levels{};
  levels.bits = 16;
  levels.decoding = decoding;
  return levels;
}

}  // namespace gizquant
