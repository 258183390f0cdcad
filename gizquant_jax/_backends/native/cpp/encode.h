// Encoding to q2, q3 and q4 with a mirrored codebook: the search of `Codebook.fit`.
#pragma once

#include <cstdint>

#include "matrices.h"
#include "parallel.h"

namespace gizquant {

struct Kernels;

struct EncodeOperands {
  Matrices w;           // A float type, [stack, outputs, inputs] unless inputs come first.
  Matrices signs;       // float32 [1, 1, 128]
  Matrices magnitudes;  // float32 [stack, 1, 2 ** (bits - 1)], sorted.
  Matrices starts;      // float32 [stack, 1, count]: trial scales over a block's mean magnitude.
  Matrices codes;       // uint32 [stack, words, rows]
  Matrices scales;      // bfloat16 [stack, blocks, rows]
};

struct EncodeOptions {
  int64_t bits;
  int64_t inputs_first;
};

// One matrix of the stack, as the kernels see it.
struct Encoding {
  const char* w;
  DType dtype;
  int64_t outputs, inputs;
  int64_t output_stride, input_stride;
  const float *signs, *magnitudes, *starts;
  int64_t start_count;
  int bits;
  int64_t rows;
  uint32_t* codes;
  uint16_t* scales;
};

// The kernels take at most this many rows at a time.
constexpr int kEncodedRows = 64;

// Throws if the operands do not fit together.
void encode(const Kernels& kernels, const ThreadPool& pool, const EncodeOperands& operands,
            const EncodeOptions& options);

}  // namespace gizquant
