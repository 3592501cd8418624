// A stream and its workspace: the only way that kernels are launched or get memory.
//
// Every call runs twice. While JAX lowers it, it is planned: nothing is launched, and the workspace
// that it takes is added up, for XLA to allocate. So the amount may depend on shapes, dtypes and
// attributes, but not on addresses or on the device.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <type_traits>

#include "common/dtype.h"
#include "common/shapes.h"
#include "common/workers.h"

namespace numr {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;  // threads, for kernels with no reason for another number
// Those of an H100. A smaller GPU runs the same grids in more waves.
inline constexpr int64_t kMultiprocessors = 132, kResidentThreads = kMultiprocessors * 2048;
// What a block can have on every supported GPU.
inline constexpr int64_t kPortableSharedBytes = 99 * 1024;

struct Grid {
  int64_t blocks;
  int threads = kBlock;
  int64_t shared_bytes = 0;  // dynamic
};

// Thrown while planning a problem that stock JAX's lowering serves better.
struct Declined : std::runtime_error {
  using runtime_error::runtime_error;
};

class Workers {
 public:
  // The address of all memory while planning. It is not null, which would mean an unwanted array.
  static std::byte* Nowhere() { return reinterpret_cast<std::byte*>(uintptr_t{1} << 40); }

  Workers() = default;  // only plans
  Workers(cudaStream_t stream, std::byte* workspace, int64_t bytes)
      : planning_(false), stream_(stream), workspace_(workspace), capacity_(bytes) {}
  Workers(const Workers&) = delete;

  template <typename... Parameters>
  void Launch(void (*kernel)(Parameters...), Grid grid,
              std::type_identity_t<Parameters>... arguments) const {
    if (planning_ || grid.blocks == 0) return;
    const cudaLaunchConfig_t config = Configure(reinterpret_cast<const void*>(kernel), grid);
    Check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  void Fill(void* data, int byte, int64_t bytes) const;

  // The shared memory that a block can have on this GPU.
  int64_t shared_bytes() const;

  // Uninitialised workspace, which is held until the enclosing Scope or the call ends.
  std::byte* TakeBytes(int64_t bytes) const;
  template <typename T>
  T* Take(int64_t count) const {
    return reinterpret_cast<T*>(TakeBytes(count * sizeof(T)));
  }
  Output Take(int64_t count, int bytes) const { return {TakeBytes(count * bytes), bytes}; }
  template <typename T>
  T* TakeZeros(int64_t count) const {
    T* const data = Take<T>(count);
    Fill(data, 0, count * sizeof(T));
    return data;
  }

  // Frees what was taken during its life. The stream's order makes reusing that safe.
  class Scope {
   public:
    explicit Scope(const Workers& workers) : workers_(workers), used_(workers.used_) {}
    ~Scope() { workers_.used_ = used_; }

   private:
    const Workers& workers_;
    int64_t used_;
  };

  int64_t peak_bytes() const { return peak_; }

 private:
  static void Check(cudaError_t status);
  cudaLaunchConfig_t Configure(const void* kernel, Grid grid) const;

  bool planning_ = true;
  cudaStream_t stream_ = nullptr;
  std::byte* workspace_ = Nowhere();
  int64_t capacity_ = 0;
  mutable int64_t used_ = 0, peak_ = 0;
};

// Each of `rows` rows cut into `count` spans of `size` elements, the last of which may be shorter.
struct Spans {
  // About `wanted` in all, if rows are that few and long. The size is a multiple of `unit`.
  Spans(int64_t rows, int64_t length, int64_t wanted, int64_t unit)
      : size(RoundUp(CeilDiv(std::max<int64_t>(length, 1), std::max<int64_t>(wanted / rows, 1)),
                     unit)),
        count(std::max<int64_t>(CeilDiv(length, size), 1)) {}

  int64_t size, count;
};

// Why this build cannot run on a GPU, or null if it can.
const char* ProbeDevice(int ordinal);

}  // namespace numr
