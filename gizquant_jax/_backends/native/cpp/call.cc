// The checks on a call's arguments that have to build their messages.

#include "call.h"

#include <string>

namespace gizquant {

int Call::index_among(std::string_view name,
                      std::initializer_list<std::string_view> spellings) const {
  const std::string_view chosen = text(name);
  for (const std::string_view& spelling : spellings) {
    if (spelling == chosen) return static_cast<int>(&spelling - spellings.begin());
  }
  throw std::invalid_argument(std::string(name) + " cannot be " + std::string(chosen));
}

void require_dtype(const char* name, const Matrices& array, std::initializer_list<DType> allowed) {
  for (DType dtype : allowed) {
    if (array.dtype == dtype) return;
  }
  throw std::invalid_argument(std::string(name) + " has a dtype that the kernels do not read");
}

void require_shape(const char* name, const Matrices& array, int64_t count, int64_t height,
                   int64_t width) {
  if (array.count == count && array.height == height && array.width == width) return;
  auto spell = [](int64_t first, int64_t second, int64_t third) {
    using std::to_string;
    return "[" + to_string(first) + ", " + to_string(second) + ", " + to_string(third) + "]";
  };
  throw std::invalid_argument(std::string(name) + " has the shape " +
                              spell(array.count, array.height, array.width) + ", not " +
                              spell(count, height, width));
}

}  // namespace gizquant
