// Rotating activations to the weight's basis, and converting them to the type that a route takes.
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
enum class Rounding { kNone, kBFloat16, kInt8ByBlock, kInt8ByToken };

// Owns the arrays of `Activations`.
class ActivationBuffers {
 public:
  ActivationBuffers(const Weight& weight, Route route, int64_t most_tokens);
  Activations for_tokens(int64_t tokens) const;

 private:
  Aligned<float> values_, scales_, sums_;
  Aligned<uint32_t> words_;
  Aligned<int32_t> integer_sums_;
};

// Multiplies a token that is near either end of float32's range by a power of two, so that no sum
// overflows or underflows before it is scaled. Returns that factor, which is 1 for other tokens.
float bring_into_range(float* row, int64_t count);

// Fills in one token of `product.x`. `row` has its inputs, and is overwritten.
void prepare_token(const Product& product, const Rotation& rotation, Rounding rounding,
                   int64_t token, float* row);

}  // namespace gizquant
