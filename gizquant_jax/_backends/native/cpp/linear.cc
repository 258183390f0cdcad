// `x @ weight.T` for a stack of packed weights: choosing a route, and sharing out the rows.

#include <algorithm>
#include <cmath>
#include <vector>

#include "activations.h"
#include "aligned.h"
#include "kernels.h"
#include "parallel.h"
#include "token_groups.h"

namespace gizquant {
namespace {

// A block of this many tokens, and the sums of a tile, stay together in a 512 KiB cache.
constexpr int64_t kMostTokensAtOnce = 256;
constexpr int64_t kMostSumsInTile = 32 << 10;
// A tile of few rows reads memory in short stretches, and one of many is hard to share evenly.
constexpr int64_t kFewestRowsInTile = 512, kMostRowsInSharedTile = 1024, kMostRowsInTile = 2048;
// Waking a thread takes about as long as this many multiplications of one token.
constexpr int64_t kWorkForOneThread = 1 << 20;

struct Arguments {
  const Call& call;

  Matrices x = call.array("x");  // float32 [stack, tokens, inputs]
  Matrices y = call.array("y");  // The result, float32 [stack, tokens, rows].
  WeightStack weights{call};
  // As for `token_groups`. The result of a token that has no expert is left unwritten.
  Matrices bounds = call.array("bounds");
  // If present, float32 [matrices, 1, 1]. Each multiplies the results of its matrix.
  Matrices gains = call.array("gains");

  RotationKind rotation = call.choice<RotationKind>("rotation", {"none", "signed", "regular"});
  int64_t rotation_size = call.number("rotation_size");
  Matrices signs = call.array("signs");  // float32 [1, 1, 128], for the signed rotation.
  Rounding rounding =
      call.choice<Rounding>("rounding", {"none", "bfloat16", "int8_by_block", "int8_by_token"});
};

void check(const Arguments& arguments) {
  const Matrices &x = arguments.x, &y = arguments.y;
  x.require({DType::kF32});
  y.require(DType::kF32, x.count, x.height, y.width);
  const int64_t matrices = matrix_count(x, arguments.bounds), size = arguments.rotation_size;
  arguments.weights.check(matrices, y.width, x.width);
  if (!arguments.gains.empty()) {
    arguments.gains.require(DType::kF32, matrices, 1, 1);
  }
  if (arguments.rotation == RotationKind::kSignedHadamard) {
    require(size == kBlock, "a signed rotation takes 128 inputs");
    arguments.signs.require(DType::kF32, 1, 1, kBlock);
  } else if (arguments.rotation == RotationKind::kRegularHadamard) {
    require(size > 0 && (size & (size - 1)) == 0 && size % 3 == 1 && x.width % size == 0,
            "a regular rotation takes a power of 4 that divides the inputs");
  }
}

// Whether `gemv_w4.h` can tabulate the weight's INT8 numbers, none of which may be NaN.
bool suits_gemv_w4(const Weight& weight) {
  const float* table = weight.levels.table;
  return weight.levels.bits == 4 && weight.multipliers.dtype == DType::kE4M3 &&
         std::all_of(table, table + 16, [](float level) { return std::isfinite(level); });
}

Route choose_route(const Kernels& kernels, const Weight& weight, Rounding rounding,
                   int64_t tokens) {
  // The GEMVs and the INT8 GEMM apply a scale to a sum of at least 16 products.
  const bool long_groups = weight.scales.segment_bits >= 4;
  const bool one_scale_in_block = weight.scales.segments() == 1;
  const bool has_multipliers = weight.multipliers.present();
  const bool gemv = tokens == 1 && long_groups &&
                    (!has_multipliers || (weight.multipliers.segment_bits >= 4 &&
                                          gemv_takes_multipliers(weight.levels.bits)));
  const bool int8_inputs = rounding == Rounding::kInt8ByBlock || rounding == Rounding::kInt8ByToken;
  // W4's INT8 weights are computed in float32. Converting them to int8 pays only when several
  // tokens share them.
  const bool int8_weights =
      has_multipliers ? !gemv && one_scale_in_block : weight.levels.int8_unit != 0;
  if (int8_inputs && int8_weights && long_groups && kernels.gemm_int8) {
    return gemv && one_scale_in_block ? Route::kGemvInt8 : Route::kGemmInt8;
  }
  if (gemv) {
    const bool w4 = kernels.has_gemv_w4 && one_scale_in_block && suits_gemv_w4(weight);
    return w4 ? Route::kGemvW4 : Route::kGemvFloat32;
  }
  const bool bfloat16 = rounding == Rounding::kBFloat16 && kernels.gemm_bfloat16;
  return bfloat16 ? Route::kGemmBFloat16 : Route::kGemmFloat32;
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
        multipliers_(route == Route::kGemvW4 ? nullptr : for_scale_array(weight.multipliers)),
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

void multiply_matrix(const Kernels& kernels, const ThreadPool& pool, const Arguments& arguments,
                     const TokenGroup& group) {
  const Weight weight = arguments.weights.at(group.matrix);
  const Rotation rotation{arguments.rotation, arguments.rotation_size,
                          static_cast<const float*>(arguments.signs.data)};
  const Rounding rounding = arguments.rounding;
  const float gain =
      arguments.gains.empty() ? 1 : *arguments.gains.matrix<const float>(group.matrix);
  const int64_t tokens = group.tokens, rows = weight.rows, columns = weight.columns;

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
    const float* x = arguments.x.matrix<const float>(0) + (group.first_token + first) * columns;
    float* y = arguments.y.matrix<float>(0) + (group.first_token + first) * rows;
    const Product product{weight, route, buffers.for_tokens(count), gain, y};
    float range_factors[kMostTokensAtOnce];
    // Preparing fewer than 8 tokens takes less time than waking a thread for them.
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

void linear(const Kernels& kernels, const ThreadPool& pool, const Call& call) {
  const Arguments arguments{call};
  check(arguments);
  if (arguments.y.empty()) return;
  for (const TokenGroup& group : token_groups(arguments.x, arguments.bounds)) {
    multiply_matrix(kernels, pool, arguments, group);
  }
}

}  // namespace gizquant
