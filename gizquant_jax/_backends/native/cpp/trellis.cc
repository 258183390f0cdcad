#include "trellis.h"

#include <algorithm>
#include <vector>

#include "aligned.h"
#include "kernels.h"
#include "parallel.h"
#include "token_groups.h"

namespace gizquant {
namespace {

// The sums of a task stay in a 512 KiB cache, and its codes are read in stretches of up to 4 KiB.
constexpr int64_t kMostTokensAtOnce = 256, kMostSumsInTask = 32 << 10, kMostStrandsInTask = 1024;

std::vector<Aligned<float>> for_each_worker(int64_t workers, int64_t floats) {
  std::vector<Aligned<float>> scratch;
  for (int64_t worker = 0; worker < workers; ++worker) scratch.push_back(allocate<float>(floats));
  return scratch;
}

void multiply_tokens(const Kernels& kernels, int64_t threads, const TrellisProduct& product) {
  const int64_t work = 2 * product.strands * product.columns * product.tokens;
  const int64_t workers = workers_for(work, threads);
  const int64_t tallest = std::min(kMostSumsInTask / (2 * product.tokens), kMostStrandsInTask);
  const int64_t tasks = round_up(ceil_div(product.strands, tallest), workers);
  const int64_t height = round_up(ceil_div(product.strands, tasks), kStrandMultiple);
  const int64_t sums = 2 * height * product.tokens;
  const auto scratch = for_each_worker(workers, sums + product.tokens * kSpan);
  parallel_for(workers, ceil_div(product.strands, height), [&](int64_t task, int64_t worker) {
    const int64_t first = task * height, count = std::min(height, product.strands - first);
    kernels.multiply_strands(product,
                             {first, count, scratch[worker].get(), scratch[worker].get() + sums});
  });
}

}  // namespace

void viterbi(const Kernels& kernels, int64_t threads, const Call& call) {
  // `Search` describes these for one ring. The codes are the result.
  const Matrices targets = call.array("targets"), levels = call.array("levels");
  const Matrices codes = call.array("codes");
  const int64_t bits = call.number("bits");
  require(bits >= kNarrowestOwn && bits <= kWidestOwn, "the search takes 2 to 6 bits");
  const int windows = 1 << own_window(bits);
  const int64_t rings = targets.height;
  targets.require(DType::kF32, 1, rings, kRingSize);
  levels.require(DType::kF32, 1, 1 << bits, windows >> bits);
  codes.require(DType::kS32, 1, rings, kRingSize);

  const int64_t workers = std::min(threads, rings);
  const auto costs = for_each_worker(workers, (kRingSize + 1) * (windows >> bits));
  parallel_for(workers, rings, [&](int64_t ring, int64_t worker) {
    kernels.search_ring(
        {levels.matrix<const float>(0), targets.matrix<const float>(0) + ring * kRingSize,
         codes.matrix<int32_t>(0) + ring * kRingSize, costs[worker].get()},
        bits);
  });
}

void trellis_linear(const Kernels& kernels, int64_t threads, const Call& call) {
  // `TrellisProduct` describes these for one matrix, and `token_groups` the bounds.
  const Matrices x = call.array("x"), codes = call.array("codes"), y = call.array("y");
  const Matrices bounds = call.array("bounds");
  const int64_t bits = call.number("bits"), window = call.number("window");
  const auto mixing =
      call.choice<Mixing>("mixing", {"signed_bytes", "scaled_bytes", "half_floats"});
  require(bits >= 1 && bits <= kWidestTrellis && window >= bits && window <= kLongestWindow,
          "a trellis has 1 to 8 bits, and a window of up to 16");
  require(x.width % kSpan == 0 && codes.width % kStrandMultiple == 0,
          "a trellis has a multiple of 64 columns, and of 32 rows");
  x.require({DType::kF32});
  codes.require(DType::kU32, matrix_count(x, bounds), x.width / kTileSize * bits, codes.width);
  y.require(DType::kF32, x.count, x.height, 2 * codes.width);
  if (y.empty()) return;

  TrellisProduct product;
  product.strands = codes.width;
  product.columns = x.width;
  product.bits = static_cast<int>(bits);
  product.window = static_cast<int>(window);
  product.mixing = mixing;
  product.multiplier = static_cast<uint32_t>(call.number("multiplier"));
  product.increment = static_cast<uint32_t>(call.number("increment"));
  for (const TokenGroup& group : token_groups(x, bounds)) {
    product.codes = codes.matrix<const uint32_t>(group.matrix);
    const int64_t at_once = ceil_div(group.tokens, ceil_div(group.tokens, kMostTokensAtOnce));
    for (int64_t first = 0; first < group.tokens; first += at_once) {
      product.tokens = std::min(at_once, group.tokens - first);
      product.x = x.matrix<const float>(0) + (group.first_token + first) * x.width;
      product.y = y.matrix<float>(0) + (group.first_token + first) * y.width;
      multiply_tokens(kernels, threads, product);
    }
  }
}

}  // namespace gizquant
