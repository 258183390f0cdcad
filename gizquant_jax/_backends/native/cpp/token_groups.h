// Which tokens of a product are multiplied by which matrix of the stack.
#pragma once

#include <cstdint>
#include <vector>

#include "matrices.h"

namespace gizquant {

// Neighbouring tokens that share a matrix. Tokens are numbered through the whole stack.
struct TokenGroup {
  int64_t matrix, first_token, tokens;
};

// How many matrices the weight must have. `bounds` is as for `token_groups`.
inline int64_t matrix_count(const Matrices& x, const Matrices& bounds) {
  return bounds.empty() ? x.count : x.count * bounds.height;
}

// The groups that have tokens. `bounds` is int32 [stack, experts, 2]: each expert's first token,
// and the one after its last. Without it, each matrix takes all tokens of its entry in the stack.
inline std::vector<TokenGroup> token_groups(const Matrices& x, const Matrices& bounds) {
  if (!bounds.empty()) {
    bounds.require(DType::kS32, x.count, bounds.height, 2);
  }
  std::vector<TokenGroup> groups;
  for (int64_t matrix = 0; matrix < matrix_count(x, bounds); ++matrix) {
    int64_t entry = matrix, start = 0, end = x.height;
    if (!bounds.empty()) {
      entry = matrix / bounds.height;
      start = bounds.matrix<const int32_t>(0)[2 * matrix];
      end = bounds.matrix<const int32_t>(0)[2 * matrix + 1];
      require(0 <= start && start <= end && end <= x.height, "a group lies outside the tokens");
    }
    if (start < end) groups.push_back({matrix, entry * x.height + start, end - start});
  }
  return groups;
}

}  // namespace gizquant
