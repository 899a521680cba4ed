// The paged store of keys and values.
#pragma once

#include <cfloat>

#include "functions.h"
#include "memory.h"
#include "panel.h"

namespace causeway {

constexpr int kBlock = kPanel;  // tokens in a block
constexpr int kMaxHeadSize = 256;

// [layers, blocks, heads] of pages, each laid out so that attention is two ordinary products:
//
//   | keys: one panel, a column per token | values: a panel per 32 dimensions, an input per token |
//
// Only finite numbers are stored. A stale entry, given no weight, then adds exactly nothing.
class Cache {
 public:
  Cache(int layers, int blocks, int heads, int head_size, bool exact)
      : layers(layers),
        blocks(blocks),
        heads(heads),
        head_size(head_size),
        exact(exact),
        pages_(blocks * block_bytes(layers, heads, head_size, exact)) {}

  static size_t block_bytes(int layers, int heads, int head_size, bool exact) {
    return size_t(layers) * heads * 2 * half_page(head_size) * (exact ? 4 : 2);
  }

  // Calls visit<Keys, Values>() with the layouts of the two.
  template <class Visit>
  void with_layouts(Visit&& visit) const {
    using Narrow = std::conditional_t<kHasBf16Dot, Paired, Plain<F16>>;
    if (exact) return visit.template operator()<Plain<float>, Plain<float>>();
    visit.template operator()<Plain<F16>, Narrow>();
  }

  template <class Layout>
  auto* keys(int layer, int block, int head) const {
    size_t page = (size_t(layer) * blocks + block) * heads + head;
    return reinterpret_cast<typename Layout::Element*>(pages_.data()) +
           page * 2 * half_page(head_size);
  }

  template <class Layout>
  auto* values(int layer, int block, int head) const {
    return keys<Layout>(layer, block, head) + half_page(head_size);
  }

  // `key` and `value` may be read up to a vector past their ends.
  void put(int layer, int block, int head, int token, const float* key, const float* value) {
    with_layouts([&]<class Keys, class Values>() {
      scatter(key, keys<Keys>(layer, block, head), [&](int d) { return Keys::index(d, token); });
      scatter(value, values<Values>(layer, block, head), [&](int d) {
        return d / kPanel * kPanel * kBlock + Values::index(token, d % kPanel);
      });
    });
  }

  const int layers, blocks, heads, head_size;
  const bool exact;

 private:
  static size_t half_page(int head_size) { return round_up(head_size, kPanel) * kBlock; }

  template <class Element, class Index>
  void scatter(const float* from, Element* to, Index index) const {
    const Floats limit = splat(std::is_same_v<Element, F16> ? 65504.0f : FLT_MAX / 2);
    Element narrowed[kMaxHeadSize];
    for (int d = 0; d < head_size; d += kLanes) {
      narrow(narrowed + d, max(min(load(from + d), limit), -limit));
    }
    for (int d = 0; d < head_size; ++d) to[index(d)] = narrowed[d];
  }

  Pages pages_;
};

}  // namespace causeway
