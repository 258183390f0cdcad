// `x @ weight.T` for a stack of packed weights.
#pragma once

#include <cstdint>

#include "kernels.h"
#include "parallel.h"
#include "weight.h"

namespace gizquant {

struct LinearOperands {
  Matrices x;      // float32 [stack, tokens, inputs]
  Matrices signs;  // float32 [1, 1, 128] for a signed Hadamard rotation, or else empty.
  Matrices gains;  // float32 [matrices, 1, 1], which multiply the results, or empty.
  WeightOperands weight;
  Matrices bounds;  // As for `runs_of`. A token without an expert gets no result.
  Matrices y;       // float32 [stack, tokens, rows]
};

struct LinearOptions {
  int64_t rotation;  // A `RotationKind`.
  int64_t rotation_size;
  int64_t rounding;  // A `Rounding`. `kBFloat16` only allows that where it is faster.
  WeightOptions weight;
};

// Throws if the operands do not fit together.
void linear(const Kernels& kernels, const ThreadPool& pool, const LinearOperands& operands,
            const LinearOptions& options);

}  // namespace gizquant
