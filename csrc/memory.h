// Memory for weights, the KV cache and scratch space.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace causeway {

template <class T>
constexpr T ceil_div(T n, int unit) {
  return (n + unit - 1) / unit;
}

template <class T>
constexpr T round_up(T n, int unit) {
  return ceil_div(n, unit) * unit;
}

// Zeroed memory that costs nothing until it is touched, on huge pages where the system has them.
class Pages {
 public:
  Pages() = default;

  explicit Pages(size_t bytes) : mapped_(bytes + kHugePage) {
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(base_), kHugePage));
#ifdef MADV_HUGEPAGE
    madvise(data_, bytes, MADV_HUGEPAGE);  // a last, partial huge page stays in small ones
#endif
    limit(bytes);
  }

  Pages(Pages&& other) noexcept { *this = std::move(other); }

  Pages& operator=(Pages&& other) noexcept {
    std::swap(base_, other.base_);
    std::swap(data_, other.data_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }

  ~Pages() {
    if (!base_) return;
    ASAN_UNPOISON_MEMORY_REGION(base_, mapped_);
    munmap(base_, mapped_);
  }

  uint8_t* data() const { return data_; }

  // Has AddressSanitizer, which does not watch mapped memory, report any use outside the first
  // bytes.
  void limit([[maybe_unused]] size_t bytes) const {
    ASAN_POISON_MEMORY_REGION(base_, mapped_);
    ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
  }

 private:
  static constexpr int kHugePage = 2 << 20;
  void* base_ = nullptr;
  uint8_t* data_ = nullptr;
  size_t mapped_ = 0;
};

// Working space that only grows. Growing discards what it held.
class Scratch {
 public:
  static inline std::atomic<size_t> grown = 0;  // bytes, by all of them since the process began

  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity_) {
      pages_ = Pages(2 * count * sizeof(T));
      grown += 2 * count * sizeof(T) - capacity_;
      capacity_ = 2 * count * sizeof(T);
    }
    pages_.limit(count * sizeof(T));
    return reinterpret_cast<T*>(pages_.data());
  }

 private:
  Pages pages_;
  size_t capacity_ = 0;
};

// Rows of floats that someone else owns.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](size_t row) const { return data + row * stride; }
  Rows from(size_t row) const { return {(*this)[row], stride}; }
};

}  // namespace causeway
