// Runs a handler on XLA's stream. If the call has a workspace, that is its last result.
#include "cuda/workers.h"
#include "handlers/xla_call.h"

namespace numr {
namespace {

class CudaCall final : public XlaCall {
 public:
  CudaCall(cudaStream_t stream, auto... frame)
      : XlaCall(frame...),
        has_workspace_(Attribute("workspace") != 0),
        workers_(stream, has_workspace_ ? workspace().data : nullptr,
                 has_workspace_ ? workspace().size() : 0) {}

  const Workers& workers() const override { return workers_; }

 private:
  int result_count() const override { return XlaCall::result_count() - has_workspace_; }
  Array workspace() const { return PresentResult(result_count()); }

  bool has_workspace_;
  Workers workers_;
};

}  // namespace

void* Dispatch(void* frame, Handler handler) {
  return DispatchAs<CudaCall, ffi::PlatformStream<cudaStream_t>, ffi::Traits::kCmdBufferCompatible>(
      frame, handler);
}

}  // namespace numr
