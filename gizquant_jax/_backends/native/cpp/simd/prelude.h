// What a file in `isa/` includes before it turns on its instructions.
//
// The headers of `simd/` have no include guards and include nothing: each instruction set includes
// them in its own namespace, between GIZQUANT_BEGIN_TARGET and GIZQUANT_END_TARGET. Shared inline
// functions are included here, before that: the linker keeps one copy of each, which must run on
// every CPU. The kernels use no lambdas, since some compilers do not give them the target.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "../aligned.h"
#include "../kernels.h"

#define GIZQUANT_PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define GIZQUANT_BEGIN_TARGET(features) \
  GIZQUANT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GIZQUANT_END_TARGET GIZQUANT_PRAGMA(clang attribute pop)
#else
#define GIZQUANT_BEGIN_TARGET(features) \
  GIZQUANT_PRAGMA(GCC push_options) GIZQUANT_PRAGMA(GCC target(features))
#define GIZQUANT_END_TARGET GIZQUANT_PRAGMA(GCC pop_options)
#endif

#if defined(__SANITIZE_ADDRESS__)  // A sanitizer's checks in unrolled loops take minutes to
                                   // compile.
#define GIZQUANT_INLINE inline
#define GIZQUANT_UNROLL
#define GIZQUANT_KEEP_LOOP
#elif defined(__clang__)
#define GIZQUANT_INLINE inline __attribute__((always_inline))
#define GIZQUANT_UNROLL GIZQUANT_PRAGMA(unroll)
#define GIZQUANT_KEEP_LOOP GIZQUANT_PRAGMA(nounroll)
#else
#define GIZQUANT_INLINE inline __attribute__((always_inline))
#define GIZQUANT_UNROLL GIZQUANT_PRAGMA(GCC unroll 32)
#define GIZQUANT_KEEP_LOOP GIZQUANT_PRAGMA(GCC unroll 1)
#endif

namespace gizquant {

// How an instruction set looks up levels.
enum class Tables {
  kGathered,  // From memory, one lane at a time.
  kShuffled,  // By shuffling 16 bytes.
  kPermuted,  // By shuffling too, or by permuting vectors of 16 floats.
};

}  // namespace gizquant
