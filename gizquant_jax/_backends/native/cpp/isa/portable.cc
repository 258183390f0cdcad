// For any little-endian CPU: the compiler makes of these vectors what it can.

#include "../simd/prelude.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bytes are read out of 32-bit words");

namespace gizquant {
namespace portable {

constexpr int kLanes = 4, kPanelVectors = 4, kFloatTokens = 2;
constexpr Tables kTables = Tables::kGathered;

#include "../simd/vectors.h"

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

GIZQUANT_INLINE Floats round_to_even(Floats values) {
  return values + kRoundingShift - kRoundingShift;
}

GIZQUANT_INLINE Floats round_to_int8(Floats values) {
  values = values > 127 ? splat(127.0f) : values;
  values = values < -127 ? splat(-127.0f) : values;
  return round_to_even(values);
}

GIZQUANT_INLINE Words load_widened(const uint8_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}

GIZQUANT_INLINE Words load_widened(const uint16_t* from) {
  return Words{from[0], from[1], from[2], from[3]};
}

GIZQUANT_INLINE Floats load_float16(const uint16_t* from) {
  return widen_float16(load_widened(from) << 16);
}

#include "../simd/all.h"

}  // namespace portable

void add_portable_kernels(std::vector<Kernels>& found) {
  found.push_back({"portable", portable::multiply_tile<>, portable::encode_rows});
}

}  // namespace gizquant
