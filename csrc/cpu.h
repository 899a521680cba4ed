// Which instruction sets this CPU has, and how it prefetches.
#pragma once

#include <string>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace causeway {

// Fastest first. Asked of the portable build, and in step with CMakeLists.txt.
inline std::vector<std::string> instruction_sets() {
  std::vector<std::string> sets;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back("avx512_bf16");
  if (vnni) sets.push_back("avx512_vnni");
  if (avx512) sets.push_back("avx512");
  if (avx2) sets.push_back("avx2");
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back("neon_dot");
#elif defined(__APPLE__)
  sets.push_back("neon_dot");
#endif
  sets.push_back("neon");
#endif
  sets.push_back("portable");
  return sets;
}

}  // namespace causeway
