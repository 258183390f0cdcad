// NEON, which every 64-bit Arm has, and its INT8 dot product (Apple, Graviton 2 and later).

#include "../simd/prelude.h"

#if defined(__aarch64__)

#include <arm_neon.h>

namespace gizquant::neon {

constexpr int kLanes = 4, kPanelVectors = 4, kFloatTokens = 5;
constexpr Tables kTables = Tables::kShuffled;

#include "../simd/vectors.h"

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

GIZQUANT_INLINE Floats round_to_even(Floats values) { return vrndnq_f32(values); }

GIZQUANT_INLINE Floats round_to_int8(Floats values) {
  return round_to_even(vminq_f32(splat(127.0f), vmaxq_f32(splat(-127.0f), values)));
}

GIZQUANT_INLINE Words load_widened(const uint8_t* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from)))));
}

GIZQUANT_INLINE Words load_widened(const uint16_t* from) { return vmovl_u16(vld1_u16(from)); }

GIZQUANT_INLINE Floats load_float16(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

GIZQUANT_INLINE Bytes load_table(const uint8_t* table) { return vld1q_u8(table); }

GIZQUANT_INLINE Bytes load_tables(const uint8_t* tables, const uint16_t* places) {
  return load_table(tables + *places);
}

GIZQUANT_INLINE Bytes shuffle(Bytes table, Bytes indices) { return vqtbl1q_u8(table, indices); }

GIZQUANT_INLINE Bytes shuffle_or_zero(Bytes table, Bytes indices) {
  return shuffle(table, indices & 0x8F);
}

GIZQUANT_INLINE Bytes zip_low_bytes(Bytes a, Bytes b) { return vzip1q_u8(a, b); }
GIZQUANT_INLINE Bytes zip_high_bytes(Bytes a, Bytes b) { return vzip2q_u8(a, b); }

GIZQUANT_INLINE Bytes zip_low_halves(Bytes a, Bytes b) {
  return as<Bytes>(vzip1q_u16(as<uint16x8_t>(a), as<uint16x8_t>(b)));
}

GIZQUANT_INLINE Bytes zip_high_halves(Bytes a, Bytes b) {
  return as<Bytes>(vzip2q_u16(as<uint16x8_t>(a), as<uint16x8_t>(b)));
}

GIZQUANT_INLINE Words zip_low_words(Words a, Words b) { return vzip1q_u32(a, b); }
GIZQUANT_INLINE Words zip_high_words(Words a, Words b) { return vzip2q_u32(a, b); }

GIZQUANT_INLINE Words add_half_products(Words sums, Words a, Words b) {
  int16x8_t left = as<int16x8_t>(a), right = as<int16x8_t>(b);
  Ints with_low = vmlal_s16(as<Ints>(sums), vget_low_s16(left), vget_low_s16(right));
  return as<Words>(vmlal_high_s16(with_low, left, right));
}

// Inputs stop at -127, so a sum of two products fits in 16 bits.
struct ByteWeights {
  static constexpr int kTokens = 4, kBias = 0;
  int8x16_t weights;

  GIZQUANT_INLINE explicit ByteWeights(Words quads) : weights(as<int8x16_t>(quads)) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(as<int8x16_t>(inputs)));
    int16x8_t high = vmull_high_s8(weights, as<int8x16_t>(inputs));
    return vpadalq_s16(sums, vpaddq_s16(low, high));
  }
};

GIZQUANT_INLINE Ints add_byte_products(Ints sums, Words weights, Words inputs, Words) {
  return ByteWeights(weights).add(sums, inputs);
}

#include "../simd/all.h"
#include "../simd/byte_products.h"
#include "../simd/stream_bytes.h"

}  // namespace gizquant::neon

// Apple's compiler takes the dot product for granted. On Linux, GCC can add it to some functions.
#if defined(__ARM_FEATURE_DOTPROD)
#define BEGIN_DOT_PRODUCT
#define END_DOT_PRODUCT
#define CPU_HAS_DOT_PRODUCT true
#elif defined(__linux__) && !defined(__clang__)
#include <sys/auxv.h>
#define BEGIN_DOT_PRODUCT GIZQUANT_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#define END_DOT_PRODUCT GIZQUANT_END_TARGET
#define CPU_HAS_DOT_PRODUCT (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif

#if defined(CPU_HAS_DOT_PRODUCT)
BEGIN_DOT_PRODUCT
namespace gizquant::neon::dot_product {

struct ByteWeights {
  static constexpr int kTokens = 4, kBias = 0;
  int8x16_t weights;

  GIZQUANT_INLINE explicit ByteWeights(Words quads) : weights(as<int8x16_t>(quads)) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return vdotq_s32(sums, weights, as<int8x16_t>(inputs));
  }
};

#include "../simd/byte_products.h"

}  // namespace gizquant::neon::dot_product
END_DOT_PRODUCT
#endif

void gizquant::add_neon_kernels(std::vector<Kernels>& found) {
  Kernels kernels{"neon", neon::multiply_tile<>, neon::encode_rows, neon::multiply_bytes};
  kernels.stream_bytes = neon::stream_bytes<>;
  kernels.streams_grid = true;
  found.push_back(kernels);
#if defined(CPU_HAS_DOT_PRODUCT)
  kernels.name = "neon_dotprod";
  kernels.multiply_bytes = neon::dot_product::multiply_bytes;
  if (CPU_HAS_DOT_PRODUCT) found.push_back(kernels);
#endif
}

#else

void gizquant::add_neon_kernels(std::vector<Kernels>&) {}

#endif
