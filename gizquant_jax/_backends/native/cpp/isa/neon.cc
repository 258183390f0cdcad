// NEON, which every 64-bit Arm has, and its INT8 dot product (Apple, Graviton 2 and later).

#if defined(__aarch64__)

#include "../simd/prelude.h"

#include <arm_neon.h>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gizquant::neon {

constexpr char kName[] = "neon";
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

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return vminq_f32(a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  return vpaddlq_s16(vpaddlq_s8(as<int8x16_t>(words)));
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t first) {
  return Words{words[first % kStrandsInRing ? -1 : 7], words[0], words[1], words[2]};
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

GIZQUANT_INLINE Words add_int16_products(Words sums, Words a, Words b) {
  int16x8_t left = as<int16x8_t>(a), right = as<int16x8_t>(b);
  Ints with_low = vmlal_s16(as<Ints>(sums), vget_low_s16(left), vget_low_s16(right));
  return as<Words>(vmlal_high_s16(with_low, left, right));
}

// No input is -128, so this takes signed codes too.
GIZQUANT_INLINE Halves pair_products(Words codes, Words inputs) {
  const int8x16_t left = as<int8x16_t>(codes), right = as<int8x16_t>(inputs);
  const int16x8_t low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
  return as<Halves>(vpaddq_s16(low, vmull_high_s8(left, right)));
}

GIZQUANT_INLINE Ints add_halves(Ints sums, Halves halves) {
  return vpadalq_s16(sums, as<int16x8_t>(halves));
}

GIZQUANT_INLINE Ints add_unsigned_products(Ints sums, Words codes, Words inputs) {
  return add_halves(sums, pair_products(codes, inputs));
}

struct Int8Weights {
  static constexpr int kTokens = 4, kBias = 0;
  Words weights;

  GIZQUANT_INLINE explicit Int8Weights(Words quads) : weights(quads) {}

  GIZQUANT_INLINE Halves pairs(Words inputs) const { return pair_products(weights, inputs); }

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return add_halves(sums, pairs(inputs));
  }
};

using SmallInt8Weights = Int8Weights;

#include "../simd/all.h"
#include "../simd/gemm_int8.h"
#include "../simd/word_sweeps.h"

#include "../simd/gemv_grouped_int8.h"
#include "../simd/gemv_int8.h"

}  // namespace gizquant::neon

namespace gizquant::neon::dot_product {

#if defined(__ARM_FEATURE_DOTPROD)  // The whole build may use it, as on Apple's CPUs.

bool is_supported() { return true; }

GIZQUANT_INLINE Ints sdot(Ints sums, int8x16_t a, int8x16_t b) { return vdotq_s32(sums, a, b); }

#else

#if defined(__linux__)
bool is_supported() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#else
bool is_supported() { return false; }
#endif

// No target attribute adds the dot product to every `-march` or `-mcpu` in both GCC and Clang, and
// without one the assembler refuses the mnemonic. So the instruction is written as its encoding,
// with a symbol for the number of each register.
GIZQUANT_INLINE Ints sdot(Ints sums, int8x16_t a, int8x16_t b) {
  asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,"
      "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lv\\n, \\n\n"
      ".endr\n"
      ".inst 0x4E809400 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
      : "+w"(sums)
      : "w"(a), "w"(b));
  return sums;
}

#endif

GIZQUANT_INLINE Ints add_unsigned_products(Ints sums, Words codes, Words inputs) {
  return sdot(sums, as<int8x16_t>(codes), as<int8x16_t>(inputs));
}

struct Int8Weights {
  static constexpr int kTokens = 4, kBias = 0;
  int8x16_t weights;

  GIZQUANT_INLINE explicit Int8Weights(Words quads) : weights(as<int8x16_t>(quads)) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return sdot(sums, weights, as<int8x16_t>(inputs));
  }
};

using SmallInt8Weights = Int8Weights;

#include "../simd/gemm_int8.h"
#include "../simd/word_sweeps.h"

#include "../simd/gemv_int8.h"

}  // namespace gizquant::neon::dot_product

void gizquant::add_neon_kernels(std::vector<Kernels>& found) {
  Kernels kernels = neon::kKernels;
  kernels.gemm_int8 = neon::gemm_int8;
  kernels.gemv_int8 = neon::gemv_int8<>;
  kernels.gemv_grouped_int8 = neon::gemv_grouped_int8;
  found.push_back(kernels);
  if (!neon::dot_product::is_supported()) return;
  kernels.name = "neon_dotprod";
  kernels.gemm_int8 = neon::dot_product::gemm_int8;
  kernels.gemv_int8 = neon::dot_product::gemv_int8<>;
  found.push_back(kernels);
}

#endif
