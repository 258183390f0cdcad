// Causal attention over a KV cache: cutting it into tasks, and joining their softmaxes.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "aligned.h"
#include "kernels.h"
#include "parallel.h"

namespace gizquant {
namespace {

// A few queries make too few tasks, so each takes only this many pages. The cut does not depend on
// the number of threads, and so neither does the result.
constexpr int64_t kPagesInTask = 8;

struct Arguments {
  const Call& call;

  KVCache cache{call};
  // float32 [sequences, tokens, query heads * size], with the scale of the scores applied.
  Matrices queries = call.array("queries");
  Matrices y = call.array("y");                // The result, likewise.
  Matrices sinks = call.array("sinks");        // If present, float32 [sequences, 1, query heads].
  Matrices soft_cap = call.array("soft_cap");  // If present, float32 [1, 1, 1].
  int64_t window = call.number("window");

  int64_t query_heads() const { return queries.width / cache.key_size; }
  int64_t group_size() const { return query_heads() / cache.heads(); }
};

void check(const Arguments& arguments) {
  const KVCache& cache = arguments.cache;
  cache.check();
  const int64_t heads = cache.heads() * std::max<int64_t>(arguments.group_size(), 1);
  const int64_t tokens = arguments.queries.height;
  arguments.queries.require(DType::kF32, cache.sequences(), tokens, heads * cache.key_size);
  arguments.y.require(DType::kF32, cache.sequences(), tokens, heads * cache.value_size);
  if (!arguments.sinks.empty()) arguments.sinks.require(DType::kF32, cache.sequences(), 1, heads);
  if (!arguments.soft_cap.empty()) arguments.soft_cap.require(DType::kF32, 1, 1, 1);
  require(arguments.window > 0 && arguments.window <= cache.capacity,
          "a window must lie within the cache");
}

// Some rows of one head, and the tasks among which their pages are shared.
struct RowTile {
  int64_t head, first_row;
  int rows;
  size_t first_task, tasks;
};

class Attention {
 public:
  explicit Attention(const Arguments& arguments)
      : arguments_(arguments), cache_(arguments.cache), group_size_(arguments.group_size()) {
    const int64_t rows = cache_.pages.count * arguments.queries.height * group_size_;
    queries_.reserve(rows);  // The tasks point into these two.
    positions_.reserve(rows);
    for (int64_t head = 0; head < cache_.pages.count; ++head) add_head(head);
    int64_t floats = 0;
    for (const AttentionTask& task : tasks_) floats += result_floats(task);
    results_ = allocate<float>(floats);
    float* free = results_.get();
    for (AttentionTask& task : tasks_) {
      task.sums = free;
      task.peaks = task.sums + task.rows * cache_.value_size;
      task.totals = task.peaks + task.rows;
      free += result_floats(task);
    }
  }

  void run(const Kernels& kernels, int64_t threads) const {
    // A page takes as long to decode as a few rows take to multiply by it.
    int64_t work = 0;
    for (const AttentionTask& task : tasks_) {
      work += (task.rows + 4) * (task.end_page - task.first_page + 1);
    }
    work *= kPageTokens * (cache_.key_size + cache_.value_size);
    const int64_t workers = workers_for(work, threads), floats = attention_scratch(cache_);
    const Aligned<float> scratch = allocate<float>(workers * floats);
    parallel_for(workers, tasks_.size(), [&](int64_t task, int64_t worker) {
      kernels.attend(tasks_[task], scratch.get() + worker * floats);
    });
    const int64_t outputs = queries_.size() * cache_.value_size;
    parallel_for(workers_for(4 * outputs, threads), tiles_.size(), [&](int64_t tile, int64_t) {
      for (int row = 0; row < tiles_[tile].rows; ++row) finish(tiles_[tile], row);
    });
  }

 private:
  int64_t result_floats(const AttentionTask& task) const {
    return round_up(task.rows * (cache_.value_size + 2), kCacheLine / sizeof(float));
  }

  int64_t query_head(int64_t head, int64_t row) const {
    return head % cache_.heads() * group_size_ + row % group_size_;
  }

  // A row's place in the queries or in the result.
  float* place(const Matrices& array, int64_t size, int64_t head, int64_t row) const {
    return array.matrix<float>(head / cache_.heads()) + row / group_size_ * array.width +
           query_head(head, row) * size;
  }

  void fill(int64_t head, int64_t first_row, int64_t end_row, float value) const {
    for (int64_t row = first_row; row < end_row; ++row) {
      std::fill_n(place(arguments_.y, cache_.value_size, head, row), cache_.value_size, value);
    }
  }

  void add_head(int64_t head) {
    const int64_t sequence = head / cache_.heads(), length = cache_.length(sequence);
    const int64_t all_rows = arguments_.queries.height * group_size_;
    const int64_t tokens =
        std::max<int64_t>(arguments_.queries.height - cache_.padding(sequence), 0);
    if (length > cache_.capacity || tokens > length) return fill(head, 0, all_rows, NAN);
    const int64_t rows = tokens * group_size_;
    fill(head, rows, all_rows, 0);
    for (int64_t first = 0; first < rows; first += kMostAttentionRows) {
      const int count = static_cast<int>(std::min<int64_t>(kMostAttentionRows, rows - first));
      for (int64_t row = first; row < first + count; ++row) {
        queries_.push_back(place(arguments_.queries, cache_.key_size, head, row));
        positions_.push_back(static_cast<int32_t>(length - tokens + row / group_size_));
      }
      add_tile({head, first, count, tasks_.size(), 0}, length, rows <= kMostAttentionRows);
    }
  }

  void add_tile(RowTile tile, int64_t length, bool is_only_tile) {
    AttentionTask task = {};
    task.cache = &cache_;
    task.head = tile.head;
    task.rows = tile.rows;
    task.queries = &queries_.back() + 1 - tile.rows;
    task.positions = &positions_.back() + 1 - tile.rows;
    task.window = static_cast<int32_t>(arguments_.window);
    task.soft_cap = arguments_.soft_cap.empty() ? 0 : *arguments_.soft_cap.matrix<const float>(0);
    const int64_t earliest = std::max<int64_t>(task.positions[0] + 1 - arguments_.window, 0);
    const int64_t end = std::min<int64_t>(positions_.back() + 1, length - kPageTokens);
    task.end_page = earliest / kPageTokens;
    const int64_t end_page = end > earliest ? ceil_div(end, kPageTokens) : task.end_page;
    do {
      task.first_page = task.end_page;
      task.end_page = is_only_tile ? std::min(task.first_page + kPagesInTask, end_page) : end_page;
      task.has_exact_tokens = task.end_page == end_page;
      tasks_.push_back(task);
      ++tile.tasks;
    } while (task.end_page < end_page);
    tiles_.push_back(tile);
  }

  void finish(const RowTile& tile, int row) const {
    const AttentionTask *const first = &tasks_[tile.first_task], *const end = first + tile.tasks;
    float sink = -INFINITY;
    if (!arguments_.sinks.empty()) {
      const float* sinks = arguments_.sinks.matrix<const float>(tile.head / cache_.heads());
      sink = sinks[query_head(tile.head, tile.first_row + row)];
    }
    float peak = sink;
    for (const AttentionTask* task = first; task < end; ++task) {
      peak = std::max(peak, task->peaks[row]);
    }
    float total = std::exp(sink - peak);
    for (const AttentionTask* task = first; task < end; ++task) {
      task->peaks[row] = std::exp(task->peaks[row] - peak);
      total += task->totals[row] * task->peaks[row];
    }
    const int64_t size = cache_.value_size;
    float* y = place(arguments_.y, size, tile.head, tile.first_row + row);
    std::fill_n(y, size, 0.0f);
    for (const AttentionTask* task = first; task < end; ++task) {
      const float share = task->peaks[row] / total, *sums = task->sums + row * size;
      for (int64_t channel = 0; channel < size; ++channel) y[channel] += share * sums[channel];
    }
  }

  const Arguments& arguments_;
  const KVCache& cache_;
  const int64_t group_size_;
  std::vector<const float*> queries_;
  std::vector<int32_t> positions_;
  std::vector<RowTile> tiles_;
  std::vector<AttentionTask> tasks_;
  Aligned<float> results_;
};

}  // namespace

void attention(const Kernels& kernels, int64_t threads, const Call& call) {
  const Arguments arguments{call};
  check(arguments);
  Attention(arguments).run(kernels, threads);
}

}  // namespace gizquant
