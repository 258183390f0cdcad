#include "activations.h"

namespace gizquant {

// The regular Hadamard matrix is a Kronecker power of the 4 x 4 matrix that has -1/2 on its
// antidiagonal and 1/2 elsewhere.
void rotate_regular(float* row, int64_t count, int64_t size) {
  const auto butterfly = [](float* at, int64_t stride) {
    float &a = at[0], &b = at[stride], &c = at[2 * stride], &d = at[3 * stride];
    const float a_plus_b = a + b, a_minus_b = a - b, c_plus_d = c + d, c_minus_d = c - d;
    a = (a_plus_b + c_minus_d) / 2;
    b = (a_plus_b - c_minus_d) / 2;
    c = (c_plus_d + a_minus_b) / 2;
    d = (c_plus_d - a_minus_b) / 2;
  };
  // For this stride the inner loop below would have one trip, and would not vectorize.
  for (float* at = row; size > 1 && at < row + count; at += 4) butterfly(at, 1);
  for (int64_t stride = 4; stride < size; stride *= 4) {
    for (float* group = row; group < row + count; group += 4 * stride) {
      for (float* at = group; at < group + stride; ++at) butterfly(at, stride);
    }
  }
}

ActivationBuffers::ActivationBuffers(const Weight& weight, Route route, int64_t tokens)
    : tokens_(tokens), restoring_factors_(allocate<float>(tokens)) {
  int64_t count = weight.columns / kBlock * tokens;
  if (is_int8(route) || route == Route::kGemvW4) {
    words_ = allocate<uint32_t>(count * words_in_block(route));
    scales_ = allocate<float>(count * scales_in_block(route, weight));
    integer_sums_ = allocate<int32_t>(count * integer_sums_in_block(route, weight));
  } else if (route == Route::kGemmBFloat16) {
    words_ = allocate<uint32_t>(count * words_in_block(route));
  } else {
    values_ = allocate<float>(count * kBlock);
  }
  // A float GEMM needs no sums of inputs, since it adds the offsets to its decoded weights.
  if (weight.offset_array().present() && (is_gemv(route) || is_int8(route))) {
    sums_ = allocate<float>(count * weight.offset_array().segments());
  }
}

Activations ActivationBuffers::activations() const {
  return {tokens_,     values_.get(),           words_.get(), scales_.get(), integer_sums_.get(),
          sums_.get(), restoring_factors_.get()};
}

}  // namespace gizquant
