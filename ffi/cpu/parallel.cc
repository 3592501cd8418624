// Handlers run on the pool's own threads, so a queued helper may not start until they return.
// Therefore the caller never waits for a helper, only for tasks: it claims them from the same
// counter as the helpers do, and once none is left it waits for those that are already running.
#include "cpu/parallel.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "common/shapes.h"

namespace numr {
namespace {

// Shared with the helpers, which may outlive the call. They touch `body` only with a task in hand.
class Loop {
 public:
  Loop(int64_t tasks, FunctionRef<void(int64_t, int)> body) : tasks_(tasks), body_(body) {}

  void Work(int worker) {
    for (int64_t task; (task = claimed_.fetch_add(1)) < tasks_;) {
      try {
        if (!failed_.load()) body_(task, worker);
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      finished_.fetch_add(1);
    }
  }

  // At most one task per helper remains, so yielding is quicker than being put to sleep and woken.
  void Finish() {
    while (finished_.load() < tasks_) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  const FunctionRef<void(int64_t, int)> body_;
  std::atomic<int64_t> claimed_ = 0;
  std::atomic<int64_t> finished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

}  // namespace

void ParallelFor(Workers workers, int64_t tasks, FunctionRef<void(int64_t, int)> body) {
  const int64_t threads = std::min<int64_t>(workers.count(), tasks);
  if (threads <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(tasks, body);
  try {
    for (int worker = 1; worker < threads; ++worker) {
      workers.pool()->Schedule([loop, worker] { loop->Work(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that did get queued hold `body`, so the loop must run to its end, with fewer of them.
  }
  loop->Work(0);
  loop->Finish();
}

void ParallelRanges(Workers workers, int64_t size, int64_t grain,
                    FunctionRef<void(int64_t, int64_t)> body) {
  const Chunks chunks{size, workers.Tasks(size / grain)};
  ParallelFor(workers, chunks.count,
              [&](int64_t chunk, int) { body(chunks.Begin(chunk), chunks.Begin(chunk + 1)); });
}

}  // namespace numr
