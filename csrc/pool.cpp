// The pool's workers, and how they claim tasks.
#include "pool.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <vector>

#include "simd.h"

namespace causeway {
namespace {

// Long enough to bridge the Python between two steps.
constexpr auto kSpinBeforeSleep = std::chrono::microseconds(500);
constexpr int kSpinsBeforeYield = 256;

int forks = 0;  // between the first process and this one
[[maybe_unused]] const int kCountingForks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Spins until `ready`, offering the core to other threads now and then. False if it gave up.
template <class Ready>
bool spin_until(Ready ready) {
  std::chrono::steady_clock::time_point deadline{};
  for (;;) {
    for (int spin = 0; spin < kSpinsBeforeYield; ++spin) {
      if (ready()) return true;
      relax();
    }
    auto now = std::chrono::steady_clock::now();
    if (deadline == decltype(deadline){}) deadline = now + kSpinBeforeSleep;
    if (now > deadline) return false;
    std::this_thread::yield();
  }
}

// A condition variable that spins first. Waking it is free while no thread sleeps on it.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  void wake() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// One thread's unclaimed tasks. Both ends live in one word, so one exchange claims from either.
class alignas(2 * kCacheLine) Share {
 public:
  void assign(int begin, int end) { range_ = Range{begin, end}; }

  // The task claimed, or -1.
  int claim(bool from_front) {
    Range seen = range_;
    while (seen.begin < seen.end) {
      Range rest = from_front ? Range{seen.begin + 1, seen.end} : Range{seen.begin, seen.end - 1};
      if (range_.compare_exchange_weak(seen, rest)) return from_front ? seen.begin : rest.end;
    }
    return -1;
  }

 private:
  struct alignas(8) Range {
    int begin, end;
  };
  std::atomic<Range> range_ = Range{0, 0};
};

}  // namespace

class Pool::Team {
 public:
  explicit Team(int threads) : shares_(threads) {}

  ~Team() {
    closing_ = true;
    ++jobs_;
    started_.wake();
    for (auto& worker : workers_) worker.join();
  }

  bool survives() const { return forks_at_birth_ == forks; }

  void run(int tasks, Job job, uintptr_t openmp) {
    int threads = shares_.size();
    while (!openmp && std::ssize(workers_) + 1 < threads) {
      workers_.emplace_back(&Team::serve, this, workers_.size() + 1);
    }
    job_ = job;
    unfinished_ = tasks;
    auto edge = [&](int64_t thread) { return ceil_div(tasks * thread, threads); };
    for (int thread = 0; thread < threads; ++thread) {
      shares_[thread].assign(edge(thread), edge(thread + 1));
    }
    if (openmp) return borrow_threads(openmp);
    ++jobs_;
    started_.wake();
    work(0);
    finished_.wait([&] { return unfinished_ == 0; });
  }

 private:
  void borrow_threads(uintptr_t openmp) {
    using Parallel =
        void (*)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
    arrived_ = 0;
    auto body = [](void* team) {
      static_cast<Team*>(team)->work(static_cast<Team*>(team)->arrived_++);
    };
    reinterpret_cast<Parallel>(openmp)(body, this, shares_.size(), 0);
  }

  void serve(int thread) {
    for (uint64_t seen = 0; !closing_;) {
      started_.wait([&] { return jobs_ != seen || closing_; });
      seen = jobs_;
      work(thread);
    }
  }

  // job_ is read only after a claim: the job cannot end, nor the next begin, while a claim is open.
  void work(int thread) {
    int done = 0;
    for (size_t offset = 0; offset < shares_.size(); ++offset) {
      Share& share = shares_[(thread + offset) % shares_.size()];
      for (int index; (index = share.claim(offset == 0)) >= 0; ++done) {
        job_.call(job_.context, index, thread);
      }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.wake();
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const int forks_at_birth_ = forks;
  alignas(kCacheLine) Job job_{};
  std::atomic<uint64_t> jobs_ = 0;
  std::atomic<bool> closing_ = false;
  std::atomic<int> arrived_ = 0;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
  alignas(kCacheLine) Signal started_;
  Signal finished_;
};

Pool::Pool(int threads, uintptr_t openmp) : threads_(threads), openmp_(openmp) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
}

Pool::~Pool() { forget_workers_after_fork(); }

// A forked child inherits the team's memory but none of its threads, so it cannot join them.
void Pool::forget_workers_after_fork() {
  if (team_ && !team_->survives()) static_cast<void>(team_.release());
}

void Pool::share_out(int tasks, Job job) {
  forget_workers_after_fork();
  if (!team_) team_ = std::make_unique<Team>(threads_);
  team_->run(tasks, job, openmp_);
}

}  // namespace causeway
