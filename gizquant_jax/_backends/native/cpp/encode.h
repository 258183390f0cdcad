// Encoding to q2, q3 and q4 with a mirrored codebook: the search of `Codebook.fit`.
#pragma once

#include <cstdint>

#include "matrices.h"

namespace gizquant {

// One matrix of the stack, as the kernels see it.
struct Encoding {
  const char* w;
  DType dtype;
  int64_t outputs, inputs;
  int64_t output_stride, input_stride;
  const float *signs, *magnitudes, *starts;  // `encode.cc` describes the arrays.
  int64_t start_count;
  int bits;
  int64_t rows;
  uint32_t* codes;
  uint16_t* scales;
};

// The kernels take at most this many rows at a time.
constexpr int kEncodedRows = 64;

}  // namespace gizquant
