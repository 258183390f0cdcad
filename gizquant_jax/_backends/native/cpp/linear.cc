#include "linear.h"

#include <algorithm>
#include <vector>

#include "activations.h"
#include "aligned.h"
#include "runs.h"

namespace gizquant {
namespace {

// A block of this many tokens, and the sums of a tile, stay together in a 512 KiB cache.
constexpr int64_t kMostTokensAtOnce = 256;
constexpr int64_t kMostSumsInTile = 32 << 10;
// A short tile reads memory in short runs, and a tall one is hard to share evenly.
constexpr int64_t kFewestRowsInTile = 512, kMostRowsInSharedTile = 1024, kMostRowsInTile = 2048;
// Waking a thread takes about as long as this many multiplications of one token.
constexpr int64_t kWorkForOneThread = 1 << 20;

void check(const LinearOperands& operands, const LinearOptions& options) {
  const Matrices &x = operands.x, &y = operands.y;
  require_dtype("x", x, {DType::kF32});
  require_dtype("y", y, {DType::kF32});
  require_shape("y", y, x.count, x.height, y.width);
  const int64_t matrices = matrix_count(x, operands.bounds);
  check_weights(operands.weight, options.weight, matrices, y.width, x.width);
  if (!operands.gains.empty()) {
    require_dtype("gains", operands.gains, {DType::kF32});
    require_shape("gains", operands.gains, matrices, 1, 1);
  }
  require(options.rounding >= 0 && options.rounding <= static_cast<int>(Rounding::kInt8ByToken),
          "the rounding of the activations is unknown");
  int64_t size = options.rotation_size;
  switch (static_cast<RotationKind>(options.rotation)) {
    case RotationKind::kNone:
      return;
    case RotationKind::kSignedHadamard:
      require(size == kBlock, "a signed rotation takes 128 inputs");
      require_dtype("signs", operands.signs, {DType::kF32});
      return require_shape("signs", operands.signs, 1, 1, kBlock);
    case RotationKind::kRegularHadamard:
      require(size > 0 && (size & (size - 1)) == 0 && size % 3 == 1 && x.width % size == 0,
              "a regular rotation takes a power of 4 that divides the inputs");
      return;
  }
  require(false, "the rotation is unknown");
}

Route choose_route(const Kernels& kernels, const Weight& weight, Rounding rounding,
                   int64_t tokens) {
  // Both shortcuts scale sums of 16 inputs or more, and not single weights.
  bool long_groups = weight.scales.segment_bits >= 4;
  bool grid = weight.multipliers.present();
  bool streams = tokens == 1 && long_groups &&
                 (!grid || (weight.multipliers.segment_bits >= 4 &&
                            streams_with_multipliers(weight.levels.bits)));
  bool int8 = rounding == Rounding::kInt8ByBlock || rounding == Rounding::kInt8ByToken;
  // A grid is computed in floats, and packing those into bytes pays only if they are reused.
  bool fits_int8 = grid ? !streams && weight.scales.segments() == 1 : weight.levels.fit_int8;
  if (int8 && fits_int8 && long_groups && kernels.multiply_bytes) {
    return streams && weight.scales.segments() == 1 ? Route::kStreamedBytes : Route::kBytes;
  }
  if (streams && grid && weight.levels.bits == 4 && weight.multipliers.dtype == DType::kE4M3 &&
      weight.scales.segments() == 1 && weight.levels.finite && kernels.streams_grid) {
    return Route::kStreamedGrid;
  }
  if (streams) return Route::kStreamedFloats;
  bool bfloat16 = rounding == Rounding::kBFloat16 && kernels.multiply_bfloat16;
  return bfloat16 ? Route::kBFloat16 : Route::kFloats;
}

// The first row of each tile, and then the end of the last. The first tile is the tallest.
// Shared tiles shrink towards the end, so that the workers finish together even if one starts late.
std::vector<int64_t> tile_edges(int64_t rows, int64_t tokens, int64_t workers) {
  const int64_t tallest = std::min<int64_t>(kMostSumsInTile / tokens,
                                            workers > 1 ? kMostRowsInSharedTile : kMostRowsInTile);
  const int64_t shortest = std::min<int64_t>({tallest, ceil_div(rows, workers), kFewestRowsInTile});
  std::vector<int64_t> edges{0};
  while (edges.back() < rows) {
    const int64_t left = rows - edges.back();
    const int64_t height = std::clamp(left / (2 * workers - 1), shortest, tallest);
    edges.push_back(edges.back() + std::min(round_up(height, kTileMultiple), left));
  }
  return edges;
}

// The memory of one worker.
class Workspace {
 public:
  Workspace(const Weight& weight, Route route, int64_t sums)
      : row_(allocate<float>(weight.columns)),
        sums_(allocate<float>(sums)),
        scales_(allocate<float>(weight.scales.segments() * kFactorStride)),
        offsets_(for_scale_array(weight.offset_array())),
        multipliers_(route == Route::kStreamedGrid ? nullptr : for_scale_array(weight.multipliers)),
        scratch_{sums_.get(),
                 {scales_.get(), weight.scales.segment_bits},
                 {offsets_.get(), weight.offset_array().segment_bits},
                 {multipliers_.get(), weight.multipliers.segment_bits}} {}

  float* row() const { return row_.get(); }
  const Scratch& scratch() const { return scratch_; }

 private:
  static Aligned<float> for_scale_array(const ScaleArray& scale_array) {
    return scale_array.present() ? allocate<float>(scale_array.segments() * kFactorStride)
                                 : nullptr;
  }

  Aligned<float> row_, sums_, scales_, offsets_, multipliers_;
  Scratch scratch_;
};

void multiply_matrix(const Kernels& kernels, const ThreadPool& pool, const LinearOperands& operands,
                     const LinearOptions& options, const Run& run) {
  const Weight weight = weight_at(operands.weight, options.weight, run.matrix);
  const Rotation rotation{static_cast<RotationKind>(options.rotation), options.rotation_size,
                          static_cast<const float*>(operands.signs.data)};
  const Rounding rounding = static_cast<Rounding>(options.rounding);
  const float gain = operands.gains.empty() ? 1 : *operands.gains.matrix<const float>(run.matrix);
  const int64_t tokens = run.tokens, rows = weight.rows, columns = weight.columns;

  const Route route = choose_route(kernels, weight, rounding, tokens);
  const int64_t at_once = ceil_div(tokens, ceil_div(tokens, kMostTokensAtOnce));
  const int64_t work = rows * columns * at_once;
  const int64_t workers = std::clamp<int64_t>(work / kWorkForOneThread, 1, pool.threads);
  const std::vector<int64_t> edges = tile_edges(rows, at_once, workers);

  const ActivationBuffers buffers(weight, route, at_once);
  std::vector<Workspace> workspaces;
  for (int64_t worker = 0; worker < workers; ++worker) {
    workspaces.emplace_back(weight, route, round_up(edges[1], kTileMultiple) * at_once);
  }

  for (int64_t first = 0; first < tokens; first += at_once) {
    const int64_t count = std::min(at_once, tokens - first);
    const float* x = operands.x.matrix<const float>(0) + (run.first_token + first) * columns;
    float* y = operands.y.matrix<float>(0) + (run.first_token + first) * rows;
    const Product product{weight, route, buffers.for_tokens(count), gain, y};
    float range_factors[kMostTokensAtOnce];
    // A few tokens are ready before a helper would wake.
    parallel_for(pool, std::min(workers, count / 8), count, [&](int64_t token, int64_t worker) {
      float* row = workspaces[worker].row();
      std::copy_n(x + token * columns, columns, row);
      range_factors[token] = bring_into_range(row, columns);
      prepare_token(product, rotation, rounding, token, row);
    });
    parallel_for(pool, workers, edges.size() - 1, [&](int64_t tile, int64_t worker) {
      kernels.multiply_tile(kernels, product, edges[tile], edges[tile + 1] - edges[tile],
                            workspaces[worker].scratch());
    });
    for (int64_t token = 0; token < count; ++token, y += rows) {
      if (range_factors[token] == 1) continue;
      for (int64_t row = 0; row < rows; ++row) y[row] /= range_factors[token];
    }
  }
}

}  // namespace

void linear(const Kernels& kernels, const ThreadPool& pool, const LinearOperands& operands,
            const LinearOptions& options) {
  check(operands, options);
  if (operands.y.empty()) return;
  for (const Run& run : runs_of(operands.x, operands.bounds)) {
    multiply_matrix(kernels, pool, operands, options, run);
  }
}

}  // namespace gizquant
