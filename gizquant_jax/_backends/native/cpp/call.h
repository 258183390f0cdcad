// A call of the library as flat lists, which is how XLA hands it over.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels.h"
#include "matrices.h"
#include "parallel.h"

namespace gizquant {

// Operands, results and options come in the order of their structs' members.
struct Call {
  std::vector<Matrices> operands, results;
  std::vector<int64_t> options;
};

// These throw `std::invalid_argument` if the call's parts do not fit together.
void call_linear(const Kernels& kernels, const ThreadPool& pool, const Call& call);
void call_encode(const Kernels& kernels, const ThreadPool& pool, const Call& call);

}  // namespace gizquant
