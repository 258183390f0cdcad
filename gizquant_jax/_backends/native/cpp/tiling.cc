#include "tiling.h"

#include <algorithm>

#include "kernels.h"

namespace gizquant {
namespace {

// A tile of few rows reads memory in short stretches, and one of many is hard to share evenly.
constexpr int64_t kRowsInTile = 2048;
// One thread adds up the slices, so all of a weight's together have no more rows than this.
constexpr int64_t kMostRowsInSlices = 8192;
// Each slice starts with a wait for memory. The bytes of codes for two slices, and for four.
constexpr int64_t kBytesForTwoSlices = 128 << 10, kBytesForFourSlices = 1 << 20;

int64_t slice_count(const Product& product) {
  const Weight& weight = product.weight;
  if (!is_gemv(product.route)) return 1;
  const int64_t bytes = weight.rows * weight.columns * weight.levels.bits / 8;
  const int64_t wanted = bytes >= kBytesForFourSlices ? 4 : bytes >= kBytesForTwoSlices ? 2 : 1;
  const int64_t most = std::max<int64_t>(kMostRowsInSlices / weight.rows, 1);
  return std::min({wanted, most, weight.columns / kBlock});
}

}  // namespace

Tiling::Tiling(const std::vector<Product>& products, int64_t workers)
    : products_(products), workers_(workers) {
  int64_t later_sums = 0;
  for (const Product& product : products) {
    const int64_t sums = product.weight.rows * product.x.tokens, slices = slice_count(product);
    work_ += slices * sums;
    later_sums += (slices - 1) * sums;
  }
  work_left_ = work_;
  later_slices_ = allocate<float>(later_sums);
  tasks_.reserve(4 * products.size());
  float* unused = later_slices_.get();
  for (const Product& product : products) {
    const int64_t rows = product.weight.rows, blocks = product.weight.columns / kBlock;
    for (int64_t slice = 0, slices = slice_count(product); slice < slices; ++slice) {
      add_tasks(product, {0, rows, ceil_div(slice * blocks, slices),
                          ceil_div((slice + 1) * blocks, slices), slice ? unused : product.y});
      if (slice) unused += rows;
    }
  }
}

// Tiles shrink towards the end, so that the workers finish together even if one starts late.
void Tiling::add_tasks(const Product& product, const Tile& slice) {
  const int64_t tokens = product.x.tokens;
  const int64_t most_rows = kMostSumsInTile / tokens / kTileMultiple * kTileMultiple;
  const int64_t tallest = std::min(most_rows, kRowsInTile);
  const int64_t shortest = ceil_div(std::min(ceil_div(work_, workers_), kRowsInTile), tokens);
  for (Tile tile = slice; tile.first_row < slice.rows; tile.first_row += tile.rows) {
    const int64_t rows_left = slice.rows - tile.first_row;
    const int64_t height = std::clamp(work_left_ / tokens / (2 * workers_ - 1), shortest, tallest);
    const bool takes_rest = rows_left <= std::min(height + shortest / 4, most_rows);
    tile.rows = takes_rest ? rows_left : std::min(round_up(height, kTileMultiple), rows_left);
    tasks_.push_back({&product, tile});
    work_left_ -= tile.rows * tokens;
  }
}

void Tiling::add_slices() const {
  const float* __restrict sums = later_slices_.get();
  for (const Product& product : products_) {
    const int64_t rows = product.weight.rows;
    for (int64_t slice = slice_count(product); slice > 1; --slice, sums += rows) {
      for (int64_t row = 0; row < rows; ++row) product.y[row] += sums[row];
    }
  }
}

}  // namespace gizquant
