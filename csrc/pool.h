// A fork-join thread pool for jobs that last microseconds.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "memory.h"

namespace causeway {

// Each thread starts on its own contiguous share of a job's tasks, so that it reads one forward
// stream of memory, and then steals from the ends of the others' shares. A job ends when its tasks
// are done, whether or not every thread turned up: a descheduled thread holds up one task at most.
// Idle workers spin briefly, then sleep. One job runs at a time, and tasks must not throw.
class Pool {
 public:
  // `openmp` may be the address of PyTorch's GOMP_parallel. Jobs then run on its threads, which
  // would otherwise spin against the pool's own.
  explicit Pool(int threads, uintptr_t openmp = 0);
  ~Pool();

  int threads() const { return threads_; }

  // If set, takes each job's number of tasks. That shows how work would spread over any machine.
  std::optional<std::vector<int>> task_counts;

  // Calls task(index, thread) for every index below `tasks`. The caller is thread 0.
  template <class Task>
  void run(int tasks, const Task& task) {
    if (task_counts) task_counts->push_back(tasks);
    if (tasks <= 1 || threads_ == 1) {
      for (int index = 0; index < tasks; ++index) task(index, 0);
      return;
    }
    share_out(tasks, {&task, [](const void* context, int index, int thread) {
                        (*static_cast<const Task*>(context))(index, thread);
                      }});
  }

  // Calls task(row, thread) for every row, in runs long enough to be worth handing over.
  template <class Task>
  void for_rows(int rows, const Task& task) {
    constexpr int kRun = 8;
    run(ceil_div(rows, kRun), [&](int index, int thread) {
      for (int row = index * kRun; row < std::min(rows, (index + 1) * kRun); ++row) {
        task(row, thread);
      }
    });
  }

 private:
  struct Job {
    const void* context;
    void (*call)(const void* context, int index, int thread);
  };
  class Team;

  void share_out(int tasks, Job job);
  void forget_workers_after_fork();

  int threads_;
  uintptr_t openmp_;
  std::unique_ptr<Team> team_;
};

}  // namespace causeway
