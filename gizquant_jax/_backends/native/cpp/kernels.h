// The kernels of each instruction set, and which of them this CPU runs.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "encode.h"
#include "product.h"

namespace gizquant {

struct Kernels {
  const char* name;

  // The product for some rows. `first_row` is a multiple of `kTileMultiple`.
  void (*multiply_tile)(const Kernels&, const Product&, int64_t first_row, int64_t rows,
                        const Scratch&);
  void (*encode_rows)(const Encoding&, int64_t first_row, int64_t rows);

  // These add to `panel.sums`, given its decoded weights. Null where instructions are lacking.
  void (*multiply_bytes)(const Panel&, const void* quads) = nullptr;
  void (*multiply_bfloat16)(const Panel&, const void* values) = nullptr;
  // Adds a whole chunk's product with one token. It goes with `multiply_bytes`.
  void (*stream_bytes)(const Panel&, const void* prefetcher, const void* inputs) = nullptr;

  // Whether it has `Route::kStreamedGrid`, which pays only where tables are `kShuffled`.
  bool streams_grid = false;
};

// No panel is wider than this.
constexpr int kTileMultiple = 32;

// Each adds the kernels of its family that this CPU runs, slowest first.
void add_portable_kernels(std::vector<Kernels>& found);
void add_avx2_kernels(std::vector<Kernels>& found);
void add_avx512_kernels(std::vector<Kernels>& found);
void add_neon_kernels(std::vector<Kernels>& found);

const std::vector<Kernels>& available_kernels();

// Throws if this CPU does not run them.
const Kernels& kernels_named(std::string_view name);

}  // namespace gizquant
