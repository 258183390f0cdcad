// Conversions of single numbers.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace gizquant {

// A float32 of this size has no fraction, so adding it to a number and subtracting it again rounds
// that number to the nearest whole one.
constexpr float kRoundingShift = 3 << 22;

inline float nearest_whole(float value) { return value + kRoundingShift - kRoundingShift; }

inline uint32_t bits_of(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

// The nearest bfloat16.
inline uint16_t bfloat16_bits(float value) {
  const uint32_t bits = bits_of(value);
  return static_cast<uint16_t>(std::isnan(value) ? 0x7FC0
                                                 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

inline float from_bfloat16(uint16_t leading_bits) {
  const uint32_t bits = uint32_t{leading_bits} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace gizquant
