// AVX2 with FMA and F16C: x86 CPUs since Haswell and Zen.

#if defined(__x86_64__)

#include "../simd/prelude.h"

#include <immintrin.h>

GIZQUANT_BEGIN_TARGET("avx2,fma,f16c")
namespace gizquant::avx2 {

constexpr char kName[] = "avx2";
constexpr int kLanes = 8, kPanelVectors = 2, kFloatTokens = 6;
constexpr Tables kTables = Tables::kShuffled;

#include "../simd/vectors.h"

template <class Vector>
GIZQUANT_INLINE __m256i raw(Vector vector) {
  return reinterpret_cast<__m256i>(vector);
}

GIZQUANT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

GIZQUANT_INLINE Floats round_to_even(Floats values) {
  return _mm256_round_ps(values, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

GIZQUANT_INLINE Floats round_to_int8(Floats values) {
  // These return their second operand if it is NaN.
  return round_to_even(_mm256_min_ps(splat(127.0f), _mm256_max_ps(splat(-127.0f), values)));
}

GIZQUANT_INLINE Words load_widened(const uint8_t* from) {
  return as<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

GIZQUANT_INLINE Words load_widened(const uint16_t* from) {
  return as<Words>(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

GIZQUANT_INLINE Floats load_float16(const uint16_t* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

GIZQUANT_INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }

GIZQUANT_INLINE Ints sum_signed_bytes(Words words) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), raw(words));
  return as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

GIZQUANT_INLINE Words load_previous_strands(const uint32_t* words, int64_t) {
  const Words previous{7, 0, 1, 2, 3, 4, 5, 6};
  return as<Words>(_mm256_permutevar8x32_epi32(load<__m256i>(words), raw(previous)));
}

GIZQUANT_INLINE Bytes load_table(const uint8_t* table) {
  __m128i bytes = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return as<Bytes>(_mm256_broadcastsi128_si256(bytes));
}

GIZQUANT_INLINE Bytes load_tables(const uint8_t* tables, const uint16_t* places) {
  return as<Bytes>(
      _mm256_set_m128i(load<__m128i>(tables + places[4]), load<__m128i>(tables + places[0])));
}

GIZQUANT_INLINE Bytes shuffle(Bytes table, Bytes indices) {
  return as<Bytes>(_mm256_shuffle_epi8(raw(table), raw(indices)));
}

GIZQUANT_INLINE Bytes shuffle_or_zero(Bytes table, Bytes indices) {
  return shuffle(table, indices);
}

GIZQUANT_INLINE Bytes zip_low_bytes(Bytes a, Bytes b) {
  return as<Bytes>(_mm256_unpacklo_epi8(raw(a), raw(b)));
}

GIZQUANT_INLINE Bytes zip_high_bytes(Bytes a, Bytes b) {
  return as<Bytes>(_mm256_unpackhi_epi8(raw(a), raw(b)));
}

GIZQUANT_INLINE Bytes zip_low_halves(Bytes a, Bytes b) {
  return as<Bytes>(_mm256_unpacklo_epi16(raw(a), raw(b)));
}

GIZQUANT_INLINE Bytes zip_high_halves(Bytes a, Bytes b) {
  return as<Bytes>(_mm256_unpackhi_epi16(raw(a), raw(b)));
}

GIZQUANT_INLINE Words zip_low_words(Words a, Words b) {
  return as<Words>(_mm256_unpacklo_epi32(raw(a), raw(b)));
}

GIZQUANT_INLINE Words zip_high_words(Words a, Words b) {
  return as<Words>(_mm256_unpackhi_epi32(raw(a), raw(b)));
}

GIZQUANT_INLINE Words add_int16_products(Words sums, Words a, Words b) {
  sums += as<Words>(_mm256_madd_epi16(raw(a), raw(b)));
  asm("" : "+x"(sums));  // Without this, GCC defers the additions and spills the products.
  return sums;
}

// `maddubs` multiplies unsigned bytes by signed ones, so this computes `|w| * (x * sign(w))`. No
// input is -128, so its 16-bit sums of two products cannot saturate.
struct Int8Weights {
  static constexpr int kTokens = 4, kBias = 0;
  __m256i weights, magnitudes;

  GIZQUANT_INLINE explicit Int8Weights(Words quads)
      : weights(raw(quads)), magnitudes(_mm256_abs_epi8(weights)) {}

  GIZQUANT_INLINE Halves pairs(Words inputs) const {
    return as<Halves>(_mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(raw(inputs), weights)));
  }

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    return add_halves(sums, pairs(inputs));
  }
};

GIZQUANT_INLINE Halves pair_products(Words codes, Words inputs) {
  return as<Halves>(_mm256_maddubs_epi16(raw(codes), raw(inputs)));
}

GIZQUANT_INLINE Ints add_halves(Ints sums, Halves halves) {
  return as<Ints>(add_int16_products(as<Words>(sums), as<Words>(halves), splat(0x10001u)));
}

#include "../simd/small_int8.h"

#include "../simd/all.h"
#include "../simd/gemm_int8.h"
#include "../simd/word_sweeps.h"

#include "../simd/gemv_grouped_int8.h"
#include "../simd/gemv_int8.h"

}  // namespace gizquant::avx2
GIZQUANT_END_TARGET

void gizquant::add_avx2_kernels(std::vector<Kernels>& found) {
  // Some compilers cannot ask for F16C, but every CPU with these two has it.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  Kernels kernels = avx2::kKernels;
  kernels.gemm_int8 = avx2::gemm_int8;
  kernels.gemv_int8 = avx2::gemv_int8<>;
  kernels.gemv_grouped_int8 = avx2::gemv_grouped_int8;
  found.push_back(kernels);
}

#endif
