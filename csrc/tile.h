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

// The same for the panel after this one, fetched from a few places at once. A core keeps more
// misses in flight on several streams than on one, which is a fifth more bandwidth on Zen 3.
struct PrefetchNextPanel {
  uintptr_t at;
  size_t bytes;  // in a panel
  int pace;

  PrefetchNextPanel(const void* panel, size_t bytes, int pace)
      : at(reinterpret_cast<uintptr_t>(panel) + bytes), bytes(bytes), pace(pace) {}

  template <int Bytes>
  INLINE void advance() {
    constexpr int kLines = Bytes / kCacheLine;
    constexpr int kStreams = kLines <= 4 ? kLines : 3;
    UNROLL for (int line = 0; line < kLines; line += kStreams, at += pace) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        __builtin_prefetch(reinterpret_cast<const void*>(at + stream * (bytes / kStreams)));
      }
    }
  }
};

// Fetches weights as Prefetch does, and `InputBytes` of the inputs with each step. A band of inputs
// is far larger than a core's own caches, and a tile reads it in too many short runs for the
// hardware to foresee.
template <int InputBytes>
struct PrefetchWithInputs {
  static constexpr int kLines = ceil_div(InputBytes, kCacheLine);
  Prefetch weights, inputs;

  PrefetchWithInputs(Prefetch weights, const void* inputs)
      : weights(weights), inputs(inputs, 0, InputBytes / kLines) {}

  template <int Bytes>
  INLINE void advance() {
    weights.advance<Bytes>();
    inputs.advance<kLines * kCacheLine>();
  }
};

INLINE Floats multiply_add(Floats weights, const float* input, Floats sum) {
  return fma_in_place(weights, splat(*input), sum);
}

INLINE Floats multiply_add(Words weights, const Bf16* pair, Floats sum) {
  return dot_pairs(weights, splat(load<uint32_t>(pair)), sum);
}

// Sums for some rows, and for `Vectors` of a panel's columns from the `First` vector on. A narrow
// tile has room for more rows, so that each weight is decoded once for all of them.
template <int Height, int Vectors = kPanelVectors, int First = 0>
struct Tile {
  Floats sums[Height][Vectors];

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
  // MostAhead. If it `Unpacks`, the weights that it decodes are stored for other tiles too.
  template <int Stride, int MostAhead = INT_MAX, bool Unpacks = false, class Input, class Reader>
  INLINE void accumulate(const Input* inputs, Reader& panel, int steps, auto& prefetch,
                         Input* unpacked = nullptr) {
    for_runs(panel, steps, [&](auto& run, int count) INLINED {
      _Pragma("GCC unroll 1") for (int step = 0; step < count; ++step, inputs += kStep) {
        prefetch.template advance<std::min(Reader::kStepBytes, MostAhead)>();
        read_step<Input>(run, [&](int input, auto weights) INLINED {
          each([&](Floats& sum, int row, int column) INLINED {
            sum = multiply_add(weights(column / kLanes), inputs + row * Stride + input, sum);
          });
          if constexpr (Unpacks) store_weights<First, Vectors>(unpacked, input, weights);
        });
        if constexpr (Unpacks) unpacked += kStepWeights;
      }
    });
  }

 private:
  // The shorter side runs innermost, since its operands must all be in registers at once.
  template <class Visit>
  INLINE void each(Visit visit) {
    UNROLL for (int i = 0; i < Height * Vectors; ++i) {
      constexpr bool kByRow = Vectors < Height;
      const int row = kByRow ? i / Vectors : i % Height;
      const int vector = kByRow ? i % Vectors : i / Height;
      visit(sums[row][vector], row, (First + vector) * kLanes);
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
