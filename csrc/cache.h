// The paged store of keys and values.
#pragma once

#include <cfloat>
#include <vector>

#include "functions.h"
#include "memory.h"
#include "panel.h"

namespace causeway {

constexpr int kBlock = kPanel;  // tokens in a block
constexpr int kMaxHeadSize = 512;

// One attention layer's cache. Each block and head has a page, laid out so that attention is two
// ordinary products:
//
//   | keys: one panel, a column per token | values: a panel per 32 dimensions, an input per token |
//
// Pages go [runs, heads, kRunBlocks]. A head's consecutive blocks are then one stream,
// which the hardware prefetches twice as fast as software can, and little memory is touched before
// it is used.
//
// A sliding layer has fewer pages than blocks, and is told which page each block has for now.
//
// Only finite numbers are stored. A stale entry, given no weight, then adds exactly nothing.
class Cache {
 public:
  Cache(int blocks, int heads, int head_size, bool exact, int window_pages)
      : blocks(blocks),
        heads(heads),
        head_size(head_size),
        exact(exact),
        window_pages(window_pages),
        page_of_(window_pages ? blocks : 0),
        pages_(round_up(window_pages ? window_pages : blocks, kRunBlocks) * 2 *
               half_page(head_size) * heads * (exact ? 4 : 2)) {}

  void attach(int block, int page) { page_of_[block] = page; }

  // Calls visit<Layout>() with the layout of its panels.
  template <class Visit>
  void with_layout(Visit&& visit) const {
    if (exact) return visit.template operator()<Plain<float>>();
    visit.template operator()<std::conditional_t<kHasBf16Dot, Paired, Plain<F16>>>();
  }

  template <class Layout>
  auto* keys(int block, int head) const {
    return reinterpret_cast<typename Layout::Element*>(pages_.data()) +
           page(block, head) * 2 * half_page(head_size);
  }

  template <class Layout>
  auto* values(int block, int head) const {
    return keys<Layout>(block, head) + half_page(head_size);
  }

  // Returns whether they were finite. `key` and `value` may be read up to a vector past their ends.
  bool put(int block, int head, int token, const float* key, const float* value) {
    with_layout([&]<class Layout>() {
      scatter(key, keys<Layout>(block, head), [&](int d) { return Layout::index(d, token); });
      scatter(value, values<Layout>(block, head), [&](int d) {
        return d / kPanel * kPanel * kBlock + Layout::index(token, d % kPanel);
      });
    });
    Floats faults{};  // NaN where a number is not finite
    for (int d = 0; d < head_size; d += kLanes) {
      faults += iota() + d < head_size ? load(key + d) * 0.0f + load(value + d) * 0.0f : Floats{};
    }
    return sum(faults) == 0;
  }

  void copy(int source, int target) {
    const size_t bytes = 2 * half_page(head_size) * (exact ? 4 : 2);
    for (int head = 0; head < heads; ++head) {
      std::memmove(pages_.data() + page(target, head) * bytes,
                   pages_.data() + page(source, head) * bytes, bytes);
    }
  }

  const int blocks, heads, head_size;
  const bool exact;
  const int window_pages;  // 0 if each block has its own

 private:
  static constexpr int kRunBlocks = 32;

  static size_t half_page(int head_size) { return round_up(head_size, kPanel) * kBlock; }

  size_t page(int block, int head) const {
    const size_t place = window_pages ? page_of_[block] : block;
    return (place / kRunBlocks * heads + head) * kRunBlocks + place % kRunBlocks;
  }

  template <class Element, class Index>
  void scatter(const float* from, Element* to, Index index) const {
    const Floats limit = splat(std::is_same_v<Element, F16> ? 65504.0f : FLT_MAX / 2);
    Element narrowed[kMaxHeadSize];
    for (int d = 0; d < head_size; d += kLanes) {
      narrow(narrowed + d, max(min(load(from + d), limit), -limit));
    }
    for (int d = 0; d < head_size; ++d) to[index(d)] = narrowed[d];
  }

  std::vector<int> page_of_;
  Pages pages_;
};

}  // namespace causeway
