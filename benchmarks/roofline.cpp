// Prints this machine's limits: bytes read a second, and floating-point operations a second.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../csrc/memory.h"
#include "../csrc/simd.h"

using namespace causeway;

constexpr int kSums = 12, kTurns = 10'000'000, kTries = 12;
constexpr size_t kBytes = 1 << 30;
volatile float seed = 1, sink;

// The best of several tries: a shared host takes time away, and never adds any.
template <class Work>
double least_seconds(int threads, Work work) {
  double least = 1e9;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> crew;
    for (int thread = 0; thread < threads; ++thread) crew.emplace_back(work, thread);
    for (auto& thread : crew) thread.join();
    least = std::min(
        least, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  return least;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  Pages pages(kBytes);
  std::memset(pages.data(), 1, kBytes);
  double reading = least_seconds(threads, [&](int thread) {
    const size_t share = kBytes / threads / kVectorBytes * kVectorBytes;
    Words seen{};
    for (size_t at = 0; at < share; at += kVectorBytes)
      seen ^= load<Words>(pages.data() + thread * share + at);
    sink = sum((Floats)seen);
  });
  double multiplying = least_seconds(threads, [](int) {
    Floats sums[kSums], x = splat(seed);
    for (Floats& one : sums) one = splat(seed);
    for (int turn = 0; turn < kTurns; ++turn) {
      UNROLL for (Floats& one : sums) {
        if constexpr (kHasBf16Dot) {
          one = dot_pairs((Words)x, (Words)x, one);
        } else {
          one = fma(x, x, one);
        }
      }
    }
    for (Floats one : sums) sink = sum(one);
  });
  const double operations = 2.0 * threads * kTurns * kSums * kLanes * (kHasBf16Dot ? 2 : 1);
  std::printf("%f %f\n", kBytes / reading, operations / multiplying);
}
