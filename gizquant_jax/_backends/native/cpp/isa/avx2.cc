// AVX2 with FMA and F16C: x86 CPUs since Haswell and Zen.

#include "../simd/prelude.h"

#if defined(__x86_64__)

#include <immintrin.h>

GIZQUANT_BEGIN_TARGET("avx2,fma,f16c")
namespace gizquant::avx2 {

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

GIZQUANT_INLINE Words add_half_products(Words sums, Words a, Words b) {
  sums += as<Words>(_mm256_madd_epi16(raw(a), raw(b)));
  asm("" : "+x"(sums));  // Or else GCC would put off all additions, and spill the products.
  return sums;
}

// The instruction multiplies unsigned bytes by signed ones, so the weights hand their signs to the
// inputs. Inputs stop at -127, so a sum of two products cannot saturate.
struct ByteWeights {
  static constexpr int kTokens = 4, kBias = 0;
  __m256i weights, magnitudes;

  GIZQUANT_INLINE explicit ByteWeights(Words quads)
      : weights(raw(quads)), magnitudes(_mm256_abs_epi8(weights)) {}

  GIZQUANT_INLINE Ints add(Ints sums, Words inputs) const {
    __m256i pairs = _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(raw(inputs), weights));
    return sums + as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
};

// For a single token it is cheaper that the inputs hand over their signs.
GIZQUANT_INLINE Ints add_byte_products(Ints sums, Words weights, Words inputs, Words magnitudes) {
  __m256i pairs =
      _mm256_maddubs_epi16(raw(magnitudes), _mm256_sign_epi8(raw(weights), raw(inputs)));
  return sums + as<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#include "../simd/all.h"
#include "../simd/byte_products.h"
#include "../simd/stream_bytes.h"

}  // namespace gizquant::avx2
GIZQUANT_END_TARGET

void gizquant::add_avx2_kernels(std::vector<Kernels>& found) {
  // No CPU has these two without F16C, which some compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  Kernels kernels{"avx2", avx2::multiply_tile<>, avx2::encode_rows, avx2::multiply_bytes};
  kernels.stream_bytes = avx2::stream_bytes<>;
  kernels.streams_grid = true;
  found.push_back(kernels);
}

#else

void gizquant::add_avx2_kernels(std::vector<Kernels>&) {}

#endif
