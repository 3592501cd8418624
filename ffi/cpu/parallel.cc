// Handlers run on the pool's own threads, so a queued helper may not start until they return.
// Therefore the caller never waits for a helper, only for tasks: it claims them from the same
// counters as the helpers do, and once none is left it waits for those that are already running.
//
// Each worker starts on its own share of the tasks before it helps with the others'. Successive
// loops over the same data then mostly find it in the same core's cache.
#include "cpu/parallel.h"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "common/shapes.h"
#include "cpu/memory.h"

namespace numr {
namespace {

// Shared with the helpers, which may outlive the call. They touch `body` only with a task in hand.
class Loop {
 public:
  Loop(int64_t tasks, int threads, FunctionRef<void(int64_t, int)> body)
      : shares_{tasks, threads}, body_(body), claimed_(threads) {}

  void Work(int worker) {
    for (int64_t i = 0; i < shares_.count; ++i) {
      const int64_t share = (worker + i) % shares_.count;
      const int64_t begin = shares_.Begin(share), size = shares_.Size(share);
      for (int64_t task; (task = claimed_[share].count.fetch_add(1)) < size;)
        Run(begin + task, worker);
    }
  }

  // At most one task per helper remains, so yielding is quicker than being put to sleep and woken.
  void Finish() {
    while (finished_.load() < shares_.size) std::this_thread::yield();
    if (error_) std::rethrow_exception(error_);
  }

 private:
  struct alignas(kCacheLineBytes) Claimed {
    std::atomic<int64_t> count = 0;
  };

  void Run(int64_t task, int worker) {
    try {
      if (!failed_.load()) body_(task, worker);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
    finished_.fetch_add(1);
  }

  const Chunks shares_;
  const FunctionRef<void(int64_t, int)> body_;
  std::vector<Claimed> claimed_;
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
  const auto loop = std::make_shared<Loop>(tasks, threads, body);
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
