// How activations are rotated and rounded, and the memory in which they then wait.
#pragma once

#include <cstdint>

#include "aligned.h"
#include "product.h"

namespace gizquant {

enum class RotationKind { kNone, kSignedHadamard, kRegularHadamard };

struct Rotation {
  RotationKind kind;
  int64_t size;
  const float* signs;  // [size], for `kSignedHadamard`.
};

// `kBFloat16` is a permission, which is used only where the CPU has bfloat16 products.
enum class Rounding { kNone, kBFloat16, kInt8ByGroup, kInt8ByToken };

// Owns the arrays of `Activations`.
class ActivationBuffers {
 public:
  ActivationBuffers(const Weight& weight, Route route, int64_t tokens);
  Activations activations() const;

 private:
  int64_t tokens_;
  Aligned<float> restoring_factors_, values_, scales_, sums_;
  Aligned<uint32_t> words_;
  Aligned<int32_t> integer_sums_;
};

void rotate_regular(float* row, int64_t count, int64_t size);

}  // namespace gizquant
