// A product with a dense bfloat16 or float16 matrix, as the kernels see it.
#pragma once

#include <cstdint>

#include "matrices.h"

namespace gizquant {

struct DenseProduct {
  const float* x;          // [tokens, columns]
  const uint16_t* weight;  // [rows, columns]
  DType dtype;
  float* y;  // [tokens, rows]
  int64_t tokens, rows, columns;
};

}  // namespace gizquant
