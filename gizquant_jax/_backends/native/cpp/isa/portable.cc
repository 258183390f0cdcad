// Kernels for any little-endian CPU, in the compiler's own vector types and without intrinsics.

#if !defined(__aarch64__)  // There, every CPU runs the NEON kernels.

#include "../simd/prelude.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bytes are read out of 32-bit words");

namespace gizquant::portable {

constexpr char kName[] = "portable";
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

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const Words biased = words ^ 0x80 * kEveryByte;
  const Words pairs = (biased & 0x00FF00FF) + (biased >> 8 & 0x00FF00FF);
  return as<Ints>((pairs & 0xFFFF) + (pairs >> 16)) - 4 * 0x80;
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t first) {
  return Words{words[first % kStrandsInRing ? -1 : 7], words[0], words[1], words[2]};
}

#include "../simd/all.h"

}  // namespace gizquant::portable

void gizquant::add_portable_kernels(std::vector<Kernels>& found) {
  found.push_back(portable::kKernels);
}

#endif
