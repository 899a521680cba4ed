# Builds csrc/ once for each instruction set, as separate modules. Code compiled for one set is then
# never linked with code for another, and Python imports only what the CPU can run.
cmake_minimum_required(VERSION 3.18...3.30)
project(causeway LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang: Causeway is installed without its native runner.")
  return()
endif()
enable_language(CXX)

set(CAUSEWAY_BUILDS "" CACHE STRING "Instruction sets to build; empty for all of the target's")
option(CAUSEWAY_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(flags_portable -DCAUSEWAY_PORTABLE)
set(flags_neon "")
set(flags_neon_dot -march=armv8.2-a+dotprod)
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
set(flags_avx512_bf16 ${flags_avx512_vnni} -mavx512bf16)
# A tile needs all 16 of AVX2's registers, and GCC's usual allocator spills one of its sums.
list(APPEND flags_avx2 $<$<CXX_COMPILER_ID:GNU>:-fira-algorithm=priority>)

if(CAUSEWAY_BUILDS)
  set(builds ${CAUSEWAY_BUILDS})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(builds portable avx2 avx512 avx512_vnni avx512_bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(builds portable neon neon_dot)
else()
  set(builds portable)
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp)
set_source_files_properties(csrc/bindings.cpp csrc/checks.cpp PROPERTIES COMPILE_OPTIONS -O1)
foreach(build IN LISTS builds)
  set(module _${build})
  nanobind_add_module(${module} NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS NB_DOMAIN causeway${module} ${sources})
  target_compile_features(${module} PRIVATE cxx_std_20)
  target_compile_definitions(${module} PRIVATE CAUSEWAY_MODULE=${module})
  # Left to fuse multiplies and adds as it likes, a compiler could round a row differently in
  # different tiles, and results would depend on the batch.
  target_compile_options(${module} PRIVATE ${flags_${build}} -ffp-contract=off -fno-math-errno -Wall -Wextra
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)  # GCC 12 faults its own intrinsics
  target_link_libraries(${module} PRIVATE Threads::Threads)
  if(CAUSEWAY_SANITIZE)
    target_compile_options(${module} PRIVATE -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${module} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS ${module} LIBRARY DESTINATION causeway/runners/cpu)
endforeach()
