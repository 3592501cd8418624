#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <thread>

#include "checks.h"

namespace numr {
namespace {

// Stands in for XLA's.
class ThreadPool final : public Pool {
 public:
  explicit ThreadPool(int size) {
    while (std::ssize(threads_) < size) threads_.emplace_back(&ThreadPool::Serve, this);
  }

  ~ThreadPool() {
    for (size_t i = 0; i < threads_.size(); ++i) Schedule(nullptr);
    for (std::thread& thread : threads_) thread.join();
  }

  void Schedule(std::function<void()> job) override {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    arrival_.notify_one();
  }

 private:
  // An empty job ends the thread.
  void Serve() {
    while (const auto job = Take()) job();
  }

  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    arrival_.wait(lock, [this] { return !jobs_.empty(); });
    const auto job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::deque<std::function<void()>> jobs_;
  std::vector<std::thread> threads_;
};

constexpr std::pair<const char*, void (*)(const Workers&)> kChecks[] = {
    {"ParallelFor", CheckParallelFor}, {"sorting", CheckSorting}, {"searching", CheckSearching},
    {"convolution", CheckConvolution}, {"solvers", CheckSolvers},
};

}  // namespace
}  // namespace numr

int main() {
  int failures = 0;
  // Kernels cut their work by the number of threads, whatever the machine has.
  for (const int threads : {1, 3, 16}) {
    numr::ThreadPool pool(threads);
    for (const auto& [name, check] : numr::kChecks) {
      std::string outcome = "ok";
      try {
        check(numr::Workers(&pool, threads));
      } catch (const std::exception& error) {
        outcome = std::string("FAILED: ") + error.what(), ++failures;
      }
      std::printf("%s on %d threads: %s\n", name, threads, outcome.c_str());
    }
  }
  return failures > 0;
}
