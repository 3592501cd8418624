// Scratch memory. XLA's ScratchAllocator provides none on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "common/dtype.h"

namespace numr {

inline constexpr int64_t kCacheLineBytes = 64;

// Asks for huge pages under a large buffer that is about to be written. Faulting a fresh buffer in
// by small pages takes longer than most kernels do.
void AdviseHugePages(void* data, size_t bytes);

// Uninitialised, cache-line aligned memory that is reused from one request to the next.
class RawScratch {
 public:
  // Earlier contents survive unless it has to grow. Throws std::bad_alloc.
  std::byte* Reserve(int64_t bytes) {
    if (bytes > capacity_) Grow(bytes);
    return data_;
  }
  Output Reserve(int64_t count, int bytes) { return {Reserve(count * bytes), bytes}; }

 private:
  struct Free {
    void operator()(void* block) const { std::free(block); }
  };
  void Grow(int64_t bytes);

  std::unique_ptr<void, Free> block_;
  std::byte* data_ = nullptr;
  int64_t capacity_ = -1;
};

template <typename T>
class Scratch {
 public:
  T* Reserve(int64_t count) { return reinterpret_cast<T*>(raw_.Reserve(count * sizeof(T))); }

 private:
  RawScratch raw_;
};

}  // namespace numr
