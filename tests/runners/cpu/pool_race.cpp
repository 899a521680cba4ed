// Run under ThreadSanitizer: each job reads what other threads wrote in the one before.
#include <chrono>
#include <thread>
#include <vector>

#include "pool.h"

int main() {
  for (int threads : {2, 3, 8}) {
    causeway::Pool pool(threads);
    std::vector<int> from(64), to(64);
    for (int job = 1; job <= 2000; ++job) {
      if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
      const int tasks = 1 << job % 7;
      pool.run(tasks, [&](int task, int) {
        for (int i = task; i < 64; i += tasks) to[i] = from[63 - i] + 1;
      });
      from.swap(to);
      if (from != std::vector<int>(64, job)) return 1;
    }
  }
}
