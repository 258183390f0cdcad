// The trellis kernels of every instruction set. They need few operations, and compile by
// themselves.
//
// Besides what `vectors.h` asks for first, and `multiply_add`, each set defines:
//   lesser(a, b)                          the minimum, of numbers that are not NaN
//   sum_signed_bytes(words)               the sum of each word's four bytes, read as int8
//   load_previous_strands(words, first)   for each strand from `first`, whose word `words` points
//                                         at, the word of the strand before it in its ring

#include <string_view>

#include "../simd/prelude.h"
#include "../trellis.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace gizquant::trellis_portable {

constexpr int kLanes = 4, kPanelVectors = 2, kFloatTokens = 5;

#include "../simd/vectors.h"

#if defined(__aarch64__)  // Every 64-bit Arm has NEON.
GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return vminq_f32(a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  return vpaddlq_s16(vpaddlq_s8(as<int8x16_t>(words)));
}
#else
GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return a < b ? a : b; }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const Words biased = words ^ 0x80 * kEveryByte;
  const Words pairs = (biased & 0x00FF00FF) + (biased >> 8 & 0x00FF00FF);
  return as<Ints>((pairs & 0xFFFF) + (pairs >> 16)) - 4 * 0x80;
}
#endif

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t first) {
  return Words{words[first % kStrandsInRing ? -1 : 7], words[0], words[1], words[2]};
}

#include "../simd/trellis_product.h"
#include "../simd/viterbi.h"

}  // namespace gizquant::trellis_portable

#if defined(__x86_64__)

GIZQUANT_BEGIN_TARGET("avx2,fma")
namespace gizquant::trellis_avx2 {

constexpr int kLanes = 8, kPanelVectors = 2, kFloatTokens = 6;

#include "../simd/vectors.h"

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), as<__m256i>(words));
  return as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t) {
  const Words previous{7, 0, 1, 2, 3, 4, 5, 6};
  return as<Words>(_mm256_permutevar8x32_epi32(load<__m256i>(words), as<__m256i>(previous)));
}

#include "../simd/trellis_product.h"
#include "../simd/viterbi.h"

}  // namespace gizquant::trellis_avx2
GIZQUANT_END_TARGET

#if defined(GIZQUANT_EMULATE_AVX512)  // So that the tests can run it on any x86 CPU.
#include "emulated_avx512.h"
#else
GIZQUANT_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif
namespace gizquant::trellis_avx512 {

constexpr int kLanes = 16, kPanelVectors = 2, kFloatTokens = 12;
// Where an intrinsic is called with this mask, GCC 12 would warn about its own unmasked form.
constexpr uint16_t kAllLanes = 0xFFFF;

#include "../simd/vectors.h"

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return _mm512_maskz_min_ps(kAllLanes, a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_set1_epi8(1), as<__m512i>(words));
  return as<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t) {
  const Words previous{7, 0, 1, 2, 3, 4, 5, 6, 15, 8, 9, 10, 11, 12, 13, 14};
  return as<Words>(
      _mm512_maskz_permutexvar_epi32(kAllLanes, as<__m512i>(previous), load<__m512i>(words)));
}

#include "../simd/trellis_product.h"
#include "../simd/viterbi.h"

}  // namespace gizquant::trellis_avx512
#if !defined(GIZQUANT_EMULATE_AVX512)
GIZQUANT_END_TARGET
#endif

#endif

gizquant::TrellisKernels gizquant::trellis_kernels([[maybe_unused]] const Kernels& kernels) {
#if defined(__x86_64__)
  const std::string_view name = kernels.name;
  if (name == "avx2") return {trellis_avx2::search_ring, trellis_avx2::multiply_strands};
  if (name.substr(0, 6) == "avx512") {
    return {trellis_avx512::search_ring, trellis_avx512::multiply_strands};
  }
#endif
  return {trellis_portable::search_ring, trellis_portable::multiply_strands};
}
