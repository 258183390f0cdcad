// Encoding to q2 to q6 with a mirrored codebook, with or without error feedback within blocks.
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
  // These are null for plain rounding.
  const float *feedback_matrices, *error_weights, *loss_triangles, *feedback_trials;
  int bits;
  int64_t rows;
  uint32_t* codes;
  uint16_t* scales;
};

// The kernels take at most this many rows at a time.
constexpr int kEncodedRows = 64;
// The search for a level is linear, so XLA's binary search is as fast for wider codes.
constexpr int kMostEncodedBits = 6;
// The scales at which error feedback is tried.
constexpr int kFeedbackTrials = 4;

}  // namespace gizquant
