// Cutting products into the tiles that threads take.
#pragma once

#include <cstdint>
#include <vector>

#include "aligned.h"
#include "product.h"

namespace gizquant {

// A tile's sums, and a block of its tokens, stay together in a 512 KiB cache.
constexpr int64_t kMostSumsInTile = 32 << 10;

// A tile of one of a call's products.
struct Task {
  const Product* product;
  Tile tile;
};

// The tasks that together compute some products.
//
// The codes of a block lie together, and those of a row far apart. A thread that took only some of
// a short weight's rows would read memory in short stretches, which is slow. So a GEMV is first cut
// into *slices* of blocks, each with its own sums. That cut depends only on the weight, so the
// result does not depend on the number of threads.
class Tiling {
 public:
  Tiling(const std::vector<Product>& products, int64_t workers);

  const std::vector<Task>& tasks() const { return tasks_; }
  // Completes the results, once all tasks are done.
  void add_slices() const;

 private:
  void add_tasks(const Product& product, const Tile& slice);

  const std::vector<Product>& products_;
  const int64_t workers_;
  int64_t work_ = 0, work_left_ = 0;  // In rows times tokens, over all slices.
  Aligned<float> later_slices_;       // The first slice writes to the result itself.
  std::vector<Task> tasks_;
};

}  // namespace gizquant
