// The kernels of each instruction set, and which of them this CPU runs.
#pragma once

#include <cstdint>
#include <vector>

#include "activations.h"
#include "dense.h"
#include "encode.h"
#include "kv_cache.h"
#include "product.h"
#include "trellis.h"

namespace gizquant {

struct Kernels {
  const char* name;

  void (*prepare_token)(const Product&, const Rotation&, Rounding, int64_t token,
                        const float* inputs, float* row);
  // The tile's `first_row` is a multiple of `kTileMultiple`.
  void (*multiply_tile)(const Kernels&, const Product&, const Tile&, const Scratch&);
  void (*encode_rows)(const Encoding&, int64_t first_row, int64_t rows);
  void (*search_ring)(const Search&, int bits);
  void (*multiply_strands)(const TrellisProduct&, const StrandRange&);
  void (*multiply_dense)(const DenseProduct&, int64_t first_row, int64_t rows);
  void (*attend)(const AttentionTask&, float* scratch);
  bool has_gemv_w4;

  // `multiply_tile` calls the rest, so that an extension of its instruction set can replace them.
  // They add to a panel's sums, and are null where the instructions are lacking.
  void (*gemm_int8)(const Panel&, const void* decoded) = nullptr;
  void (*gemm_bfloat16)(const Panel&, const void* decoded) = nullptr;
  void (*gemv_int8)(const void* sweeps) = nullptr;
  void (*gemv_grouped_int8)(const void* sweeps) = nullptr;
};

// The rows of any instruction set's panel divide this.
constexpr int kTileMultiple = 32;

// Each adds the kernels of its family that this CPU runs, slowest first.
void add_portable_kernels(std::vector<Kernels>& found);
void add_avx2_kernels(std::vector<Kernels>& found);
void add_avx512_kernels(std::vector<Kernels>& found);
void add_neon_kernels(std::vector<Kernels>& found);

const std::vector<Kernels>& available_kernels();

}  // namespace gizquant
