#include "call.h"

#include "encode.h"
#include "linear.h"

namespace gizquant {
namespace {

void require_counts(const Call& call, size_t operands, size_t results, size_t options) {
  require(call.operands.size() == operands && call.results.size() == results &&
              call.options.size() == options,
          "the number of operands, results or options is wrong");
}

}  // namespace

void call_linear(const Kernels& kernels, const ThreadPool& pool, const Call& call) {
  require_counts(call, 13, 1, 10);
  const auto& [operands, results, options] = call;
  const WeightOperands weight{operands[3], operands[4], operands[5],  operands[6], operands[7],
                              operands[8], operands[9], operands[10], operands[11]};
  const WeightOptions weight_options{options[3], options[4], options[5], options[6],
                                     options[7], options[8], options[9]};
  linear(kernels, pool, {operands[0], operands[1], operands[2], weight, operands[12], results[0]},
         {options[0], options[1], options[2], weight_options});
}

void call_encode(const Kernels& kernels, const ThreadPool& pool, const Call& call) {
  require_counts(call, 4, 2, 2);
  const auto& [operands, results, options] = call;
  encode(kernels, pool,
         {operands[0], operands[1], operands[2], operands[3], results[0], results[1]},
         {options[0], options[1]});
}

}  // namespace gizquant
