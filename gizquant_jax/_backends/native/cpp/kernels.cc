#include "kernels.h"

#include <stdexcept>
#include <string>

namespace gizquant {

const std::vector<Kernels>& available_kernels() {
  static const std::vector<Kernels> kAvailable = [] {
    std::vector<Kernels> found;
    add_portable_kernels(found);
    add_avx2_kernels(found);
    add_avx512_kernels(found);
    add_neon_kernels(found);
    return found;
  }();
  return kAvailable;
}

const Kernels& kernels_named(std::string_view name) {
  for (const Kernels& kernels : available_kernels()) {
    if (name == kernels.name) return kernels;
  }
  throw std::invalid_argument("this CPU does not run the instruction set " + std::string(name));
}

}  // namespace gizquant
