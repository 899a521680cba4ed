// The inner loop of every product: a few rows of inputs times one panel, summed in registers.
//
// Each output has one accumulator, which takes its inputs in order. So its bits do not depend on
// the number of rows, on where a sum is stored and resumed, or on which thread computes it.
#pragma once

#include <algorithm>
#include <climits>

#include "memory.h"
#include "panel.h"

namespace causeway {

// Pulls memory towards the cache, a little for every cache line that a tile consumes.
struct Prefetch {
  uintptr_t at;  // may run past any allocation, so it is not a pointer
  int pace;      // bytes a line: less than a line when several tiles share the work

  explicit Prefetch(const void* from, size_t lead = 0, int pace = kCacheLine)
      : at(reinterpret_cast<uintptr_t>(from) + lead), pace(pace) {}

  template <int Bytes>
  INLINE void advance() {
    UNROLL for (int line = 0; line < Bytes / kCacheLine; ++line, at += pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(at));
    }
  }
};

INLINE Floats multiply_add(Floats weights, const float* input, Floats sum) {
  return fma_in_place(weights, splat(*input), sum);
}

INLINE Floats multiply_add(Words weights, const Bf16* pair, Floats sum) {
  return dot_pairs(weights, splat(load<uint32_t>(pair)), sum);
}

template <int Height>
struct Tile {
  Floats sums[Height][kPanelVectors];

  INLINE void clear() {
    each([](Floats& sum, int, int) INLINED { sum = Floats{}; });
  }

  INLINE void resume(Rows from) {
    each([&](Floats& sum, int row, int column) INLINED { sum = load(from[row] + column); });
  }

  INLINE void save(Rows to) {
    each([&](Floats& sum, int row, int column) INLINED { store(to[row] + column, sum); });
  }

  // inputs: [Height, Stride], float or Bf16. A step prefetches as much as it reads, up to
  // MostAhead.
  template <int Stride, int MostAhead = INT_MAX, class Input, class Reader>
  INLINE void accumulate(const Input* inputs, Reader& panel, int steps, Prefetch& prefetch) {
    _Pragma("GCC unroll 1") for (int step = 0; step < steps; ++step, inputs += kStep) {
      prefetch.advance<std::min(Reader::kStepBytes, MostAhead)>();
      read_step<Input>(panel, [&](int input, auto weights) INLINED {
        each([&](Floats& sum, int row, int column) INLINED {
          sum = multiply_add(weights(column / kLanes), inputs + row * Stride + input, sum);
        });
      });
    }
  }

 private:
  // The shorter side runs innermost, since its operands must all be in registers at once.
  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int i = 0; i < Height * kPanelVectors; ++i) {
      constexpr bool kByRow = kPanelVectors < Height;
      const int row = kByRow ? i / kPanelVectors : i % Height;
      const int vector = kByRow ? i % kPanelVectors : i / Height;
      visit(sums[row][vector], row, vector * kLanes);
    }
  }
};

// Calls body<height>(), which turns a run-time height into a compile-time one.
template <int Tallest, class Body>
INLINE void with_height(int height, Body&& body) {
  if constexpr (Tallest > 1) {
    if (height < Tallest) return with_height<Tallest - 1>(height, body);
  }
  body.template operator()<Tallest>();
}

// Cuts rows into the fewest tiles, of near-equal height, and calls body<height>(first_row) on each.
template <int Tallest = kTileRows, class Body>
INLINE void for_tiles(int rows, Body&& body) {
  int tiles = ceil_div(rows, Tallest);
  int shortest = rows / tiles, taller = rows % tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    int height = shortest + (tile < taller);
    with_height<Tallest>(height, [&]<int Height>() { body.template operator()<Height>(first); });
    first += height;
  }
}

}  // namespace causeway
