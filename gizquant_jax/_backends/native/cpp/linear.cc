// `x @ weight.T` for stacks of packed weights: choosing a route, and running it.
//
// A call may have several *parts*: weights of one format that all multiply the same `x`.

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "activations.h"
#include "aligned.h"
#include "kernels.h"
#include "parallel.h"
#include "tiling.h"
#include "token_groups.h"

namespace gizquant {
namespace {

// A block of this many tokens, and the sums of a tile, stay together in a 512 KiB cache.
constexpr int64_t kMostTokensAtOnce = 256;
// A thread that takes whole tokens decodes the whole weight, which this many of them repay.
constexpr int64_t kFewestOwnTokens = 48;
constexpr int64_t kMostInputsOfOwnTokens = 2048;
// Preparing fewer inputs than this takes less time than handing them to another thread.
constexpr int64_t kInputsForOneThread = 1 << 12;

struct Part {
  WeightStack weights;
  Matrices y;  // The result, float32 [stack, tokens, rows].
};

std::vector<Part> parts_of(const Call& call) {
  const int64_t count = call.number("parts");
  std::vector<Part> parts;
  parts.reserve(std::clamp<int64_t>(count, 0, 16));  // `count` has not been checked yet.
  for (int64_t part = 0; part < count; ++part) {
    parts.push_back({WeightStack{call, part}, call.array("y", part)});
  }
  return parts;
}

struct Arguments {
  const Call& call;

  Matrices x = call.array("x");  // float32 [stack, tokens, inputs]
  std::vector<Part> parts = parts_of(call);
  // As for `token_groups`. The result of a token that has no expert is left unwritten.
  Matrices bounds = call.array("bounds");

  RotationKind rotation = call.choice<RotationKind>("rotation", {"none", "signed", "regular"});
  int64_t rotation_size = call.number("rotation_size");
  Matrices signs = call.array("signs");  // float32 [1, 1, 128], for the signed rotation.
  Rounding rounding =
      call.choice<Rounding>("rounding", {"none", "bfloat16", "int8_by_group", "int8_by_token"});
};

void check(const Arguments& arguments) {
  const Matrices& x = arguments.x;
  x.require({DType::kF32});
  require(!arguments.parts.empty(), "a product needs a weight");
  for (const auto& [weights, y] : arguments.parts) {
    y.require(DType::kF32, x.count, x.height, y.width);
    weights.check(matrix_count(x, arguments.bounds), y.width, x.width);
    require(weights.has_groups_of(arguments.parts[0].weights), "the parts differ in their groups");
  }
  const int64_t size = arguments.rotation_size;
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

// The route for weights of one format.
Route choose_route(const Kernels& kernels, const std::vector<Weight>& weights, Rounding rounding,
                   int64_t tokens) {
  const Weight& weight = weights[0];
  // The GEMVs and the INT8 GEMM apply a scale to a sum of at least 16 products.
  const bool long_groups = weight.scales.segment_bits >= 4;
  const bool one_scale_in_block = weight.scales.segments() == 1;
  const bool has_multipliers = weight.multipliers.present();
  const bool gemv = tokens == 1 && long_groups &&
                    (!has_multipliers || (weight.multipliers.segment_bits >= 4 &&
                                          gemv_takes_multipliers(weight.levels.bits)));
  const bool int8_inputs = rounding == Rounding::kInt8ByGroup || rounding == Rounding::kInt8ByToken;
  // W4's INT8 weights are computed in float32. Converting them to int8 pays only when several
  // tokens share them.
  const bool int8_weights =
      has_multipliers ? !gemv && one_scale_in_block : weight.levels.int8_unit != 0;
  if (int8_inputs && int8_weights && long_groups && kernels.gemm_int8) {
    if (gemv && one_scale_in_block) return Route::kGemvInt8;
    return gemv && has_grouped_gemv(weight.levels) ? Route::kGemvGroupedInt8 : Route::kGemmInt8;
  }
  if (gemv) {
    const bool w4 = kernels.has_gemv_w4 && one_scale_in_block &&
                    std::all_of(weights.begin(), weights.end(), suits_gemv_w4);
    return w4 ? Route::kGemvW4 : Route::kGemvFloat32;
  }
  const bool bfloat16 = rounding == Rounding::kBFloat16 && kernels.gemm_bfloat16;
  return bfloat16 ? Route::kGemmBFloat16 : Route::kGemmFloat32;
}

// At most `kMostTokensAtOnce` tokens, with the matrix of each part that multiplies them.
class Piece {
 public:
  Piece(const Kernels& kernels, const Arguments& arguments, const TokenGroup& group)
      : arguments_(arguments),
        group_(group),
        weights_(weights_of(arguments, group.matrix)),
        route_(choose_route(kernels, weights_, arguments.rounding, group.tokens)),
        buffers_(weights_[0], route_, group.tokens) {}

  int64_t tokens() const { return group_.tokens; }

  Product product(int64_t part) const {
    float* y = arguments_.parts[part].y.matrix<float>(0) + group_.first_token * weights_[part].rows;
    return {weights_[part], route_, buffers_.activations(), y};
  }

  const float* inputs(int64_t token) const {
    return arguments_.x.matrix<const float>(0) + (group_.first_token + token) * arguments_.x.width;
  }

 private:
  static std::vector<Weight> weights_of(const Arguments& arguments, int64_t matrix) {
    std::vector<Weight> weights;
    weights.reserve(arguments.parts.size());
    for (const Part& part : arguments.parts) weights.push_back(part.weights.at(matrix));
    return weights;
  }

  const Arguments& arguments_;
  TokenGroup group_;
  std::vector<Weight> weights_;
  Route route_;
  ActivationBuffers buffers_;
};

// The memory that a thread multiplies tiles in. It lasts as long as the thread, so that it stays in
// that core's cache. Only the pages that a format needs are ever touched.
struct alignas(kCacheLine) Workspace {
  float sums[kMostSumsInTile];
  float scales[kBlock * kFactorStride], offsets[kBlock * kFactorStride];
  float multipliers[kBlock * kFactorStride];
};

Scratch scratch_for(const Product& product) {
  thread_local const std::unique_ptr<Workspace> kWorkspace(new Workspace);
  Workspace& workspace = *kWorkspace;
  const Weight& weight = product.weight;
  const bool has_offsets = weight.offset_array().present();
  const bool reads_multipliers = weight.multipliers.present() && product.route != Route::kGemvW4;
  return {workspace.sums,
          {workspace.scales, weight.scales.segment_bits},
          {has_offsets ? workspace.offsets : nullptr, weight.offset_array().segment_bits},
          {reads_multipliers ? workspace.multipliers : nullptr, weight.multipliers.segment_bits}};
}

// The threads share the rows of all parts and of all pieces, such as a token's several experts.
void multiply(const Kernels& kernels, int64_t threads, const Arguments& arguments,
              const std::vector<Piece>& pieces) {
  std::vector<std::pair<const Piece*, int64_t>> tokens;
  for (const Piece& piece : pieces) {
    for (int64_t token = 0; token < piece.tokens(); ++token) tokens.emplace_back(&piece, token);
  }
  std::vector<Product> products;
  products.reserve(pieces.size() * arguments.parts.size());
  const int64_t columns = arguments.x.width;
  int64_t multiplications = 0;
  for (const Piece& piece : pieces) {
    for (size_t part = 0; part < arguments.parts.size(); ++part) {
      products.push_back(piece.product(part));
      multiplications += products.back().weight.rows * columns * piece.tokens();
    }
  }
  const int64_t workers = workers_for(multiplications, threads);
  const Tiling tiling(products, workers);

  const Rotation rotation{arguments.rotation, arguments.rotation_size,
                          static_cast<const float*>(arguments.signs.data)};
  // Neighbouring tokens share cache lines of the activations, so one thread takes a run of them.
  const int64_t count = tokens.size(),
                run = std::max(kInputsForOneThread / columns, count / 16 + 1);
  const Aligned<float> rows = allocate<float>(std::min(workers, ceil_div(count, run)) * columns);
  parallel_for(workers, ceil_div(count, run), [&](int64_t task, int64_t worker) {
    for (int64_t index = task * run; index < std::min(task * run + run, count); ++index) {
      const auto [piece, token] = tokens[index];
      kernels.prepare_token(piece->product(0), rotation, arguments.rounding, token,
                            piece->inputs(token), rows.get() + worker * columns);
    }
  });
  const Task* tasks = tiling.tasks().data();
  parallel_for(workers, tiling.tasks().size(), [&kernels, tasks](int64_t task, int64_t) {
    const auto& [product, tile] = tasks[task];
    kernels.multiply_tile(kernels, *product, tile, scratch_for(*product));
  });
  tiling.add_slices();
}

// Whether each thread should take whole tokens. It then prepares all the activations that it reads,
// and never waits for another. Those of long rows would crowd the cache that the threads share.
bool shares_tokens(const Arguments& arguments, int64_t threads) {
  const Matrices& x = arguments.x;
  return arguments.bounds.empty() && x.count == 1 && x.width <= kMostInputsOfOwnTokens &&
         threads > 1 && x.height >= 4 * threads * kFewestOwnTokens;
}

// The pieces shrink towards the end, so that the threads finish together.
void multiply_by_tokens(const Kernels& kernels, int64_t threads, const Arguments& arguments) {
  std::vector<TokenGroup> groups;
  for (int64_t first = 0, end = arguments.x.height; first < end; first += groups.back().tokens) {
    const int64_t left = end - first;
    const int64_t tokens = std::clamp(left / (2 * threads), kFewestOwnTokens, kMostTokensAtOnce);
    groups.push_back({0, first, left < 2 * kFewestOwnTokens ? left : tokens});
  }
  parallel_for(threads, groups.size(), [&](int64_t task, int64_t) {
    std::vector<Piece> pieces;
    pieces.emplace_back(kernels, arguments, groups[task]);
    multiply(kernels, 1, arguments, pieces);
  });
}

}  // namespace

void linear(const Kernels& kernels, int64_t threads, const Call& call) {
  const Arguments arguments{call};
  check(arguments);
  if (shares_tokens(arguments, threads)) return multiply_by_tokens(kernels, threads, arguments);
  std::vector<Piece> pieces;
  int64_t waiting_tokens = 0;
  for (const TokenGroup& group : token_groups(arguments.x, arguments.bounds)) {
    const int64_t at_once = ceil_div(group.tokens, ceil_div(group.tokens, kMostTokensAtOnce));
    for (int64_t first = 0; first < group.tokens; first += at_once) {
      const int64_t tokens = std::min(at_once, group.tokens - first);
      if (waiting_tokens + tokens > kMostTokensAtOnce) {
        multiply(kernels, threads, arguments, pieces);
        pieces.clear();
        waiting_tokens = 0;
      }
      pieces.emplace_back(kernels, arguments,
                          TokenGroup{group.matrix, group.first_token + first, tokens});
      waiting_tokens += tokens;
    }
  }
  if (!pieces.empty()) multiply(kernels, threads, arguments, pieces);
}

}  // namespace gizquant
