// Scratch memory that starts on a cache line.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace gizquant {

constexpr int kCacheLine = 64;

struct AlignedDelete {
  void operator()(void* memory) const { ::operator delete(memory, std::align_val_t{kCacheLine}); }
};

template <class T>
using Aligned = std::unique_ptr<T[], AlignedDelete>;

// The values are not initialized.
template <class T>
Aligned<T> allocate(int64_t count) {
  void* memory = ::operator new(count * sizeof(T), std::align_val_t{kCacheLine});
  return Aligned<T>(static_cast<T*>(memory));
}

}  // namespace gizquant
