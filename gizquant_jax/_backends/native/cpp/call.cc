#include "call.h"

#include <algorithm>
#include <string>

#include "kernels.h"

namespace gizquant {
namespace {

[[noreturn]] void refuse(std::string_view name, const std::string& complaint) {
  throw std::invalid_argument(std::string(name) + " " + complaint);
}

std::string spell_shape(int64_t count, int64_t height, int64_t width) {
  using std::to_string;
  return "[" + to_string(count) + ", " + to_string(height) + ", " + to_string(width) + "]";
}

}  // namespace

void Matrices::require(std::initializer_list<DType> dtypes) const {
  if (std::find(dtypes.begin(), dtypes.end(), dtype) != dtypes.end()) return;
  refuse(name, "has a dtype that the kernels do not read");
}

void Matrices::require(DType type, int64_t matrices, int64_t rows, int64_t columns) const {
  require({type});
  if (count == matrices && height == rows && width == columns) return;
  refuse(name, "has the shape " + spell_shape(count, height, width) + ", not " +
                   spell_shape(matrices, rows, columns));
}

Matrices Call::array(std::string_view name, int64_t index) const {
  Matrices found = find_array(name, index);
  found.name = name;
  return found;
}

int Call::index_among(std::string_view name,
                      std::initializer_list<std::string_view> spellings) const {
  const auto* found = std::find(spellings.begin(), spellings.end(), text(name));
  if (found == spellings.end()) refuse(name, "cannot be " + std::string(text(name)));
  return static_cast<int>(found - spellings.begin());
}

const std::vector<Kernels>& available_kernels() {
  static const std::vector<Kernels> kAvailable = [] {
    std::vector<Kernels> found;
#if defined(__aarch64__)
    add_neon_kernels(found);
#else
    add_portable_kernels(found);
#endif
#if defined(__x86_64__)
    add_avx2_kernels(found);
    add_avx512_kernels(found);
#endif
    return found;
  }();
  return kAvailable;
}

void answer(int64_t threads, const Call& call) {
  constexpr Handler* kHandlers[] = {linear,         dense_linear,    encode,   viterbi,
                                    trellis_linear, append_to_cache, attention};
  const int handler =
      call.choice<int>("handler", {"linear", "dense_linear", "encode", "viterbi", "trellis_linear",
                                   "append_to_cache", "attention"});
  const std::string_view instruction_set = call.text("instruction_set");
  for (const Kernels& kernels : available_kernels()) {
    if (instruction_set == kernels.name) return kHandlers[handler](kernels, threads, call);
  }
  refuse("this CPU", "does not run the instruction set " + std::string(instruction_set));
}

}  // namespace gizquant
