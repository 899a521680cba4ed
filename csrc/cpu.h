// Which builds of the library this CPU can run. Asked of the portable build, which runs anywhere.
#pragma once

#include <string>
#include <vector>

namespace causeway {

// Fastest first. The tests here match the flags in CMakeLists.txt.
inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
    sets.push_back("avx512_bf16");
  }
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace causeway
