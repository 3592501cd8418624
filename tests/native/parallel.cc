// Tasks write plain memory, so ThreadSanitizer sees any ordering that ParallelFor fails to give.
#include <future>
#include <memory>
#include <numeric>

#include "checks.h"

namespace numr {
namespace {

bool RunsEachTaskOnce(const Workers& workers, int64_t tasks) {
  std::vector<int> runs(tasks), by_worker(workers.count());
  ParallelFor(workers, tasks,
              [&](int64_t task, int worker) { ++runs[task], ++by_worker.at(worker); });
  return std::ranges::count(runs, 1) == tasks &&
         std::accumulate(by_worker.begin(), by_worker.end(), 0) == tasks;
}

bool Rethrows(const Workers& workers, int64_t first_failure) {
  try {
    ParallelFor(workers, 64, [&](int64_t task, int) {
      if (task >= first_failure) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    return true;
  }
  return false;
}

}  // namespace

void CheckParallelFor(const Workers& workers) {
  for (int64_t tasks = 0; tasks < 500; ++tasks) {
    Expect(RunsEachTaskOnce(workers, tasks), "a task did not run once, of", {tasks});
    Expect(Rethrows(workers, tasks % 64), "an exception was lost");
  }
  // As under XLA, every thread of the pool is a caller, so their helpers start late or not at all.
  std::vector<std::future<bool>> outcomes;
  for (int caller = 0; caller < 200; ++caller) {
    const auto call = std::make_shared<std::packaged_task<bool()>>(
        [workers] { return RunsEachTaskOnce(workers, 100); });
    outcomes.push_back(call->get_future());
    workers.pool()->Schedule([call] { (*call)(); });
  }
  for (auto& outcome : outcomes) Expect(outcome.get(), "a loop in the pool went wrong");
}

}  // namespace numr
