// Which tokens of a product meet which matrix.
#pragma once

#include <cstdint>
#include <vector>

#include "matrices.h"

namespace gizquant {

// Neighbouring tokens that meet one matrix. Tokens count through the whole stack.
struct Run {
  int64_t matrix, first_token, tokens;
};

// How many matrices the weight must have. `bounds` is as for `runs_of`.
inline int64_t matrix_count(const Matrices& x, const Matrices& bounds) {
  return bounds.empty() ? x.count : x.count * bounds.height;
}

// `bounds` is int32 [stack, experts, 2]: each expert's first token, and the one after its last.
// If it is empty, each matrix takes all tokens of its part of the stack. No run is empty.
inline std::vector<Run> runs_of(const Matrices& x, const Matrices& bounds) {
  if (!bounds.empty()) {
    require_dtype("bounds", bounds, {DType::kS32});
    require_shape("bounds", bounds, x.count, bounds.height, 2);
  }
  std::vector<Run> runs;
  for (int64_t matrix = 0; matrix < matrix_count(x, bounds); ++matrix) {
    int64_t part = matrix, start = 0, end = x.height;
    if (!bounds.empty()) {
      part = matrix / bounds.height;
      start = bounds.matrix<const int32_t>(0)[2 * matrix];
      end = bounds.matrix<const int32_t>(0)[2 * matrix + 1];
      require(0 <= start && start <= end && end <= x.height, "a group lies outside the tokens");
    }
    if (start < end) runs.push_back({matrix, part * x.height + start, end - start});
  }
  return runs;
}

}  // namespace gizquant
