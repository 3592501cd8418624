#include <future>
#include <limits>
#include <stdexcept>

#include "cuda/workers.h"
#include "handlers/call.h"

namespace numr {
namespace {

constexpr int64_t kAlignment = 256;  // of what is taken: a whole number of cache lines
// A kernel with more than 48 KB in all must ask for it. None has over 16 KB of static memory beside
// dynamic memory.
constexpr int64_t kUnaskedSharedBytes = 32 * 1024;

__global__ void Probe() {}

}  // namespace

void Workers::Check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

cudaLaunchConfig_t Workers::Configure(const void* kernel, Grid grid) const {
  Require(grid.blocks <= std::numeric_limits<int32_t>::max(), "the problem is too large");
  if (grid.shared_bytes > kUnaskedSharedBytes) {
    // Always the most, since another thread may be about to launch the kernel with more than we do.
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel));
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes() - attributes.sharedSizeBytes));
  }
  return {dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes), stream_, nullptr, 0};
}

void Workers::Fill(void* data, int byte, int64_t bytes) const {
  if (!planning_ && bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream_));
}

int64_t Workers::shared_bytes() const {
  if (planning_) return kPortableSharedBytes;
  int device, bytes;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

std::byte* Workers::TakeBytes(int64_t bytes) const {
  const int64_t start = RoundUp(used_, kAlignment);
  if (bytes == 0) return Nowhere();
  used_ = start + bytes;
  peak_ = std::max(peak_, used_);
  Require(planning_ || used_ <= capacity_, "the workspace is too small");
  return workspace_ + start;
}

const char* ProbeDevice(int ordinal) {
  // On a thread of its own, so that the caller's current device stays what it is.
  const cudaError_t status = std::async(std::launch::async, [=] {
                               cudaFuncAttributes attributes;
                               const cudaError_t chosen = cudaSetDevice(ordinal);
                               return chosen ? chosen : cudaFuncGetAttributes(&attributes, Probe);
                             }).get();
  return status ? cudaGetErrorString(status) : nullptr;
}

}  // namespace numr
