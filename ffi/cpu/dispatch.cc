// Runs a handler on XLA's thread pool.
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "handlers/xla_call.h"

namespace numr {
namespace {

class CpuCall final : public XlaCall, private Pool {
 public:
  CpuCall(ffi::ThreadPool& pool, auto... frame)
      : XlaCall(frame...), pool_(pool), workers_(this, pool.num_threads()) {}

  const Workers& workers() const override { return workers_; }

 private:
  Array PresentResult(int slot) const override {
    const Array result = XlaCall::PresentResult(slot);
    AdviseHugePages(result.data, result.size() * result.dtype.bytes);
    return result;
  }

  void Schedule(std::function<void()> job) override { pool_.Schedule(std::move(job)); }

  ffi::ThreadPool& pool_;
  Workers workers_;
};

}  // namespace

void* Dispatch(void* frame, Handler handler) {
  return DispatchAs<CpuCall, ffi::ThreadPool>(frame, handler);
}

}  // namespace numr
