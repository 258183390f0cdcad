// Scratch memory that starts on a cache line.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

namespace gizquant {

constexpr int kCacheLine = 64;

struct AlignedDelete {
  void* block = nullptr;
  void operator()(void*) const { ::operator delete(block); }
};

template <class T>
using Aligned = std::unique_ptr<T[], AlignedDelete>;

// The values are not initialized. An aligned `new` would take several times as long.
template <class T>
Aligned<T> allocate(int64_t count) {
  char* block = static_cast<char*>(::operator new(count * sizeof(T) + 2 * kCacheLine));
  char* start = block + -reinterpret_cast<uintptr_t>(block) % kCacheLine;
  return Aligned<T>(reinterpret_cast<T*>(start), AlignedDelete{block});
}

}  // namespace gizquant
