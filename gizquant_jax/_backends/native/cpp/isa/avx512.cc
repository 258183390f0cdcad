// AVX-512, and its extensions for INT8 (VNNI) and bfloat16 products.

#if defined(__x86_64__)

#include "../simd/prelude.h"

#if defined(GIZQUANT_EMULATE_AVX512)  // So that the tests can run it on any x86 CPU.
#include "emulated_avx512.h"
#define BEGIN_AVX512(extensions)
#define END_AVX512
#define CPU_HAS(feature) true
#else
#include <immintrin.h>
#define BEGIN_AVX512(features) GIZQUANT_BEGIN_TARGET(features)
#define END_AVX512 GIZQUANT_END_TARGET
#define CPU_HAS(feature) __builtin_cpu_supports(feature)
#endif

BEGIN_AVX512("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace gizquant::avx512 {

constexpr char kName[] = "avx512";
constexpr int kLanes = 16, kPanelVectors = 2, kFloatTokens = 12;
constexpr Tables kTables = Tables::kPermuted;

#include "../simd/vectors.h"

template <class Vector>
GIZQUANT_INLINE __m512i raw(Vector vector) {
  return reinterpret_cast<__m512i>(vector);
}

// GCC 12 warns within its own unmasked form of some intrinsics, so those are called with this mask.
constexpr uint16_t kAllLanes = 0xFFFF;

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

GIZQUANT_INLINE Floats round_to_even(Floats values) {
  return _mm512_maskz_roundscale_ps(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT);
}

GIZQUANT_INLINE Floats round_to_int8(Floats values) {
  // These return their second operand if it is NaN.
  values = _mm512_maskz_max_ps(kAllLanes, splat(-127.0f), values);
  return round_to_even(_mm512_maskz_min_ps(kAllLanes, splat(127.0f), values));
}

GIZQUANT_INLINE Words load_widened(const uint8_t* from) {
  return as<Words>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)));
}

GIZQUANT_INLINE Words load_widened(const uint16_t* from) {
  return as<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, load<__m256i>(from)));
}

GIZQUANT_INLINE Floats load_float16(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, load<__m256i>(from));
}

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), raw(words));
  return as<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t) {
  const Words previous{7, 0, 1, 2, 3, 4, 5, 6, 15, 8, 9, 10, 11, 12, 13, 14};
  return as<Words>(_mm512_maskz_permutexvar_epi32(kAllLanes, raw(previous), load<__m512i>(words)));
}

GIZQUANT_INLINE Bytes load_table(const uint8_t* table) {
  return as<Bytes>(_mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(table)));
}

GIZQUANT_INLINE Bytes shuffle(Bytes table, Bytes indices) {
  return as<Bytes>(_mm512_shuffle_epi8(raw(table), raw(indices)));
}

GIZQUANT_INLINE Bytes shuffle_or_zero(Bytes table, Bytes indices) {
  return shuffle(table, indices);
}

GIZQUANT_INLINE Bytes zip_low_bytes(Bytes a, Bytes b) {
  return as<Bytes>(_mm512_unpacklo_epi8(raw(a), raw(b)));
}

GIZQUANT_INLINE Bytes zip_high_bytes(Bytes a, Bytes b) {
  return as<Bytes>(_mm512_unpackhi_epi8(raw(a), raw(b)));
}

GIZQUANT_INLINE Floats permute(Floats table, Words indices) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, raw(indices), table);
}

GIZQUANT_INLINE Floats permute(Floats low, Floats high, Words indices) {
  return _mm512_permutex2var_ps(low, raw(indices), high);
}

// `maddubs` multiplies unsigned bytes by signed ones, so this computes `|w| * (x * sign(w))`. No
// input is -128, so its 16-bit sums of two products cannot saturate.
struct Int8Weights {
  static constexpr int kTokens = 8, kBias = 0;
  __m512i magnitudes;
  uint64_t negative;

  GIZQUANT_INLINE explicit Int8Weights(Words quads)
      : magnitudes(_mm512_abs_epi8(raw(quads))), negative(_mm512_movepi8_mask(raw(quads))) {}

  GIZQUANT_INLINE Halves pairs(Words inputs) const {
    __m512i flipped = _mm512_mask_sub_epi8(raw(inputs), negative, raw(Words{}), raw(inputs));
    return as<Halves>(_mm512_maddubs_epi16(magnitudes, flipped));
  }

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return add_halves(sums, pairs(inputs));
  }
};

GIZQUANT_INLINE Halves pair_products(Words codes, Words inputs) {
  return as<Halves>(_mm512_maddubs_epi16(raw(codes), raw(inputs)));
}

GIZQUANT_INLINE Ints add_halves(Ints sums, Halves halves) {
  return sums + as<Ints>(_mm512_madd_epi16(raw(halves), _mm512_set1_epi16(1)));
}

#include "../simd/small_int8.h"

#include "../simd/all.h"
#include "../simd/gemm_int8.h"
#include "../simd/word_sweeps.h"

#include "../simd/gemv_grouped_int8.h"
#include "../simd/gemv_int8.h"

}  // namespace gizquant::avx512
END_AVX512

BEGIN_AVX512("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512vnni")
namespace gizquant::avx512::vnni {

GIZQUANT_INLINE Ints add_unsigned_products(Ints sums, Words codes, Words inputs) {
  return as<Ints>(_mm512_dpbusd_epi32(raw(sums), raw(codes), raw(inputs)));
}

// `dpbusd` too takes unsigned bytes, but its sums have 32 bits, so a bias can make the weights so.
struct Int8Weights {
  static constexpr int kTokens = 8, kBias = 128;
  __m512i biased;

  GIZQUANT_INLINE explicit Int8Weights(Words quads) : biased(raw(quads ^ kBias * kEveryByte)) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return as<Ints>(_mm512_dpbusd_epi32(raw(sums), biased, raw(inputs)));
  }
};

using SmallInt8Weights = Int8Weights;

#include "../simd/gemm_int8.h"
#include "../simd/word_sweeps.h"

#include "../simd/gemv_int8.h"

}  // namespace gizquant::avx512::vnni
END_AVX512

BEGIN_AVX512("avx512f,avx512bw,avx512dq,avx512vl,fma,avx512bf16")
namespace gizquant::avx512::bf16 {

struct PairStep {
  static constexpr int kSteps = kBlock / 2;
  static GIZQUANT_INLINE const uint32_t* inputs(const Activations& x) { return x.words; }
  static GIZQUANT_INLINE Floats add(Floats sums, Floats weights, Words input) {
    return _mm512_dpbf16_ps(sums, as<__m512bh>(weights), as<__m512bh>(input));
  }
};

#include "../simd/gemm_float.h"

inline void gemm_bfloat16(const Panel& panel, const void* decoded) {
  const FloatPanel& values = *static_cast<const FloatPanel*>(decoded);
  Floats pairs[kBlock / 2][kPanelVectors];
  for (int pair = 0; pair < kBlock / 2; ++pair) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      // This rounds ties away from zero, and keeps a quiet NaN unless all its bits are set.
      Words even = as<Words>(values[2 * pair][vector]) + 0x8000;
      Words odd = as<Words>(values[2 * pair + 1][vector]) + 0x8000;
      pairs[pair][vector] = as<Floats>(even >> 16 | (odd & kHighHalf));
    }
  }
  for_all_tokens<FloatMicrokernel<PairStep>, kFloatTokens>(panel, pairs);
}

}  // namespace gizquant::avx512::bf16
END_AVX512

void gizquant::add_avx512_kernels(std::vector<Kernels>& found) {
  if (!CPU_HAS("avx512f") || !CPU_HAS("avx512bw")) return;
  if (!CPU_HAS("avx512dq") || !CPU_HAS("avx512vl") || !CPU_HAS("fma")) return;
  Kernels kernels = avx512::kKernels;
  kernels.gemm_int8 = avx512::gemm_int8;
  kernels.gemv_int8 = avx512::gemv_int8<>;
  kernels.gemv_grouped_int8 = avx512::gemv_grouped_int8;
  found.push_back(kernels);
  if (!CPU_HAS("avx512vnni")) return;
  kernels.name = "avx512_vnni";
  kernels.gemm_int8 = avx512::vnni::gemm_int8;
  kernels.gemv_int8 = avx512::vnni::gemv_int8<>;
  found.push_back(kernels);
  if (!CPU_HAS("avx512bf16")) return;
  kernels.name = "avx512_bf16";
  kernels.gemm_bfloat16 = avx512::bf16::gemm_bfloat16;
  found.push_back(kernels);
}

#endif
