// The only threading in the library: a parallel loop on a borrowed pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "cpu/function_ref.h"

namespace numr {

// A pool that runs each job at some later time, perhaps only after the current call has returned.
class Pool {
 public:
  virtual void Schedule(std::function<void()> job) = 0;

 protected:
  ~Pool() = default;
};

// The threads that a kernel may use, its own included. The default is its own alone.
class Workers {
 public:
  Workers() = default;
  Workers(Pool* pool, int count) : pool_(pool), count_(std::max(count, 1)) {}

  Pool* pool() const { return pool_; }
  int count() const { return count_; }

  // As many of these workers as a job of about `cycles` processor cycles repays.
  Workers For(int64_t cycles) const {
    return {pool_, static_cast<int>(std::min<int64_t>(count_, cycles / kCyclesPerWorker))};
  }

  // How many tasks to cut a divisible job into, given that more than `most` would be wasteful.
  int64_t Tasks(int64_t most) const {
    return count_ == 1 ? 1 : std::clamp<int64_t>(most, 1, count_ * kTasksPerWorker);
  }

 private:
  // Waking a pool thread costs the caller several microseconds, and the thread more.
  static constexpr int64_t kCyclesPerWorker = 40'000;
  // Several tasks each, so that a late or slow worker does not hold up the others.
  static constexpr int64_t kTasksPerWorker = 8;

  Pool* pool_ = nullptr;
  int count_ = 1;
};

// Runs body(task, worker) for each task in [0, tasks). Tasks that run at the same time have
// different `worker`s, all below workers.count(). The first exception is rethrown here.
void ParallelFor(Workers workers, int64_t tasks, FunctionRef<void(int64_t, int)> body);

// Runs body(begin, end) on disjoint ranges that cover [0, size), none much shorter than `grain`.
void ParallelRanges(Workers workers, int64_t size, int64_t grain,
                    FunctionRef<void(int64_t, int64_t)> body);

// Runs body(state, row, workers) for each row. Many rows are divided among the workers, each with
// one State for a range of them. A few costly rows take turns, and each gets all the workers.
template <typename State, typename Body>
void ParallelRows(Workers workers, int64_t rows, int64_t cycles_per_row, Body body) {
  const Workers within = workers.For(cycles_per_row), across = workers.For(rows * cycles_per_row);
  const bool take_turns = rows < 4 * within.count() && within.count() == across.count();
  ParallelRanges(take_turns ? Workers() : across, rows, 1, [&](int64_t begin, int64_t end) {
    State state;
    for (int64_t row = begin; row < end; ++row) body(state, row, take_turns ? within : Workers());
  });
}

}  // namespace numr
