// The arrays that cross into the library, and the checks on them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string_view>

namespace gizquant {

// The inputs in a block, which is the unit of packing.
constexpr int kBlock = 128;
// Rows are padded to a multiple of this, so that one word from each fills a cache line.
constexpr int kRowMultiple = 16;

// An E8M0 array arrives as `kU8`, with an option that says what it holds.
enum class DType : int64_t { kF32, kBF16, kF16, kE4M3, kS8, kU8, kU16, kU32, kS32, kE8M0 };

inline int64_t size_of(DType dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 1, 1, 1, 2, 4, 4, 1};
  return kSizes[static_cast<int>(dtype)];
}

// A row-major array [count, height, width]. An empty one stands for an operand that is left out.
struct Matrices {
  void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t count = 0, height = 0, width = 0;
  std::string_view name = "";

  bool empty() const { return count == 0 || height == 0 || width == 0; }

  // These throw `std::invalid_argument` unless the array is as described.
  void require(std::initializer_list<DType> dtypes) const;
  void require(DType dtype, int64_t count, int64_t height, int64_t width) const;

  template <class T = char>
  T* matrix(int64_t index) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + index * height * width * size_of(dtype));
  }
};

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline int64_t ceil_div(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }

inline int64_t round_up(int64_t count, int64_t multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace gizquant
