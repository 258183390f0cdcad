// AVX-512 on any x86 CPU: SIMDe, and the few intrinsics that Debian's version of it lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstdint>
#include <cstring>

#undef _mm512_madd_epi16  // Its alias takes the wrong number of arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

template <class Narrow, class Vector>
simde__m512i widen_lanes(uint16_t mask, Vector vector) {
  Narrow narrow[16];
  uint32_t wide[16];
  std::memcpy(narrow, &vector, sizeof narrow);
  for (int lane = 0; lane < 16; ++lane) wide[lane] = mask >> lane & 1 ? narrow[lane] : 0;
  return simde_mm512_loadu_si512(wide);
}

inline simde__m512 widen_float16_lanes(uint16_t mask, simde__m256i vector) {
  float wide[16];
  simde_mm256_storeu_ps(wide, simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(vector, 0)));
  simde_mm256_storeu_ps(wide + 8, simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(vector, 1)));
  return simde_mm512_maskz_mov_ps(mask, simde_mm512_loadu_ps(wide));
}

#define _mm512_maskz_cvtepu8_epi32 widen_lanes<uint8_t>
#define _mm512_maskz_cvtepu16_epi32 widen_lanes<uint16_t>
#define _mm512_maskz_cvtph_ps widen_float16_lanes
