// The product's loops: stage the inputs, then for each panel, each slice and each tile.
//
// Each kind of input is instantiated in a file of its own, which builds for several instruction
// sets share wherever they would compile it alike.
#pragma once

#include "matmul.h"
#include "tile.h"

namespace causeway {
namespace {

// Inputs in a slice: as many as keep a slice of a panel, 16 KiB, in the first-level cache.
template <class Input>
constexpr int kSlice = (16 << 10) / (kPanel * sizeof(Input));

// A tile that decodes its own weights needs registers for that too.
constexpr int kStreamedHeight = std::max(1, kTileRows * 2 / 3);
// Where vectors are short, that leaves room for few rows. Half a panel wide, a tile has over twice
// as many.
constexpr bool kHasNarrowTiles = kPanelVectors >= 4;
constexpr int kNarrowHeight = 2 * kTileRows - 1;
// Up to this many rows, decoding inside a tile is quicker than a separate pass that unpacks.
constexpr int kStreamedRows = 2 * (kHasNarrowTiles ? kNarrowHeight : kStreamedHeight);
// Bytes that each of several tiles prefetches in a step. Narrow vectors leave few loads to spare.
constexpr int kSharedFetch = std::max(2 * kCacheLine, 4 * kVectorBytes);
constexpr int kRowsAhead = 12;
constexpr int kMostBandRows = 512;  // that every panel meets in turn, so that they stay in cache

// Inputs as tiles read them: [slices, rows, kSlice], zero past the last input.
template <class Input>
struct Staged {
  Input* data;
  int rows;

  Staged(Scratch& space, int rows, int width)
      : data(space.reserve<Input>(size_t(rows) * round_up(width, kSlice<Input>))), rows(rows) {}

  Input* at(int slice, int row) const {
    return data + (size_t(slice) * rows + row) * kSlice<Input>;
  }

  void put(int row, const float* x, int width) const {
    for (int i = 0; i < width; i += kLanes) {
      Floats values{};
      if (i + kLanes <= width) {
        values = load(x + i);
      } else {
        for (int lane = 0; lane < width - i; ++lane) values[lane] = x[i + lane];
      }
      narrow(at(i / kSlice<Input>, row) + i % kSlice<Input>, values);
    }
  }
};

// For quantised weights: [rows, groups].
template <>
struct Staged<InputGroup> {
  size_t groups;
  InputGroup* data;

  Staged(Scratch& space, int rows, int width)
      : groups(ceil_div(width, kGroup)), data(space.reserve<InputGroup>(rows * groups)) {}

  void put(int row, const float* x, int width) const {
    InputGroup* to = data + row * groups;
    for (; width >= kGroup; width -= kGroup, x += kGroup) *to++ = InputGroup(x);
    if (width == 0) return;
    float padded[kGroup] = {};
    std::copy_n(x, width, padded);
    *to = InputGroup(padded);
  }
};

// Few rows: memory is the limit, so each tile decodes weights in its registers as they stream by.
// Calls run(tile, row, prefetch) on each. Between them the tiles fetch the next panel.
template <int Tallest, class Run>
INLINE void stream_panel(const void* panel, size_t bytes, int rows, Rows sums, Run run) {
  PrefetchNextPanel prefetch(panel, bytes, ceil_div(kCacheLine, ceil_div(rows, Tallest)));
  for_tiles<Tallest>(rows, [&]<int Height>(int row) {
    PrefetchNextPanel ahead = prefetch;
    Tile<Height> tile;
    tile.clear();
    run(tile, row, ahead);
    tile.save(sums.from(row));
    prefetch = ahead;
  });
}

// Bytes that a narrow tile prefetches in a step.
template <class Reader>
constexpr int kNarrowFetch = round_up(Reader::kStepBytes / 2, kCacheLine);

// One half of a slice's columns, times one tile of rows. Returns the reader, past the slice. Out of
// line, so that the loop has all the registers.
template <int Half, int Height, bool Unpacks, class Input, class Reader>
__attribute__((noinline)) Reader stream_half(const Input* x, Reader panel, int steps, bool first,
                                             Prefetch& prefetch, Rows sums,
                                             Input* __restrict unpacked) {
  Prefetch ahead = prefetch;
  Tile<Height, kPanelVectors / 2, Half * kPanelVectors / 2> tile;
  first ? tile.clear() : tile.resume(sums);
  tile.template accumulate<kSlice<Input>, kNarrowFetch<Reader>, Unpacks>(x, panel, steps, ahead,
                                                                         unpacked);
  tile.save(sums);
  prefetch = ahead;
  return panel;
}

// One slice, already unpacked, times every row. Each tile fetches the next one's inputs.
template <class Input>
void multiply_slice(const Input* x, int rows, const Input* weights, int steps, bool first,
                    Prefetch prefetch, Rows sums) {
  for_tiles(rows, [&]<int Height>(int row) {
    Unpacked<Input> panel{weights};
    const Input* inputs = x + row * kSlice<Input>;
    PrefetchWithInputs<Height * kStep * sizeof(Input)> ahead(prefetch,
                                                             inputs + Height * kSlice<Input>);
    Tile<Height> tile;
    first ? tile.clear() : tile.resume(sums.from(row));
    tile.template accumulate<kSlice<Input>, kSharedFetch>(inputs, panel, steps, ahead);
    tile.save(sums.from(row));
    prefetch = ahead.weights;
  });
}

// A few more rows, as when a draft is verified: a narrow tile decodes each slice as it multiplies.
// `Unpacks` is for more rows than `Height`: the tile then stores the decoded slice, and the other
// rows are multiplied by that copy.
template <int Height, bool Unpacks, class Input, class Reader>
void stream_halves(Staged<Input> x, int first_row, int rows, Reader panel, int steps, Rows sums) {
  constexpr int kSliceSteps = kSlice<Input> / kStep;
  alignas(kCacheLine) Input unpacked[kSlice<Input> * kPanel];
  const int fetched = 2 * kNarrowFetch<Reader> + ceil_div(rows - Height, kTileRows) * kSharedFetch;
  const int pace = ceil_div(kCacheLine * Reader::kStepBytes, fetched);
  for (int slice = 0; steps > 0; ++slice, steps -= kSliceSteps) {
    const int count = std::min(steps, kSliceSteps);
    const bool first = slice == 0;
    const Input* inputs = x.at(slice, first_row);
    Prefetch ahead(position(panel), kSliceSteps * Reader::kStepBytes, pace);
    stream_half<0, Height, Unpacks>(inputs, panel, count, first, ahead, sums, unpacked);
    panel = stream_half<1, Height, Unpacks>(inputs, panel, count, first, ahead, sums, unpacked);
    if constexpr (Unpacks) {
      inputs += Height * kSlice<Input>;
      multiply_slice(inputs, rows - Height, unpacked, count, first, ahead, sums.from(Height));
    }
  }
}

// Many rows: arithmetic is the limit, so a slice is decoded once and every tile reads it from
// cache. Between them the tiles fetch the next slice.
template <class Input, class Reader>
void reuse_panel(Staged<Input> x, int first_row, int rows, Reader panel, int steps, Rows sums) {
  constexpr int kSliceSteps = kSlice<Input> / kStep;
  alignas(kCacheLine) Input unpacked[kSlice<Input> * kPanel];
  int pace = ceil_div(kCacheLine * Reader::kStepBytes, kSharedFetch * ceil_div(rows, kTileRows));
  for (int slice = 0; steps > 0; ++slice, steps -= kSliceSteps) {
    int count = std::min(steps, kSliceSteps);
    Prefetch prefetch(position(panel), kSliceSteps * Reader::kStepBytes, pace);
    const Input* weights = unpacked;
    if constexpr (std::is_same_v<Reader, Unpacked<Input>>) {
      weights = panel.at;
      panel.at += count * kStepWeights;
    } else {
      unpack(panel, count, unpacked);
    }
    multiply_slice(x.at(slice, first_row), rows, weights, count, slice == 0, prefetch, sums);
  }
}

template <class Input, Reads<Input> Reader>
void multiply_panel(Staged<Input> x, int first_row, int rows, Reader panel, int steps, Rows sums) {
  constexpr int kSliceSteps = kSlice<Input> / kStep;
  if (rows > kStreamedRows) return reuse_panel(x, first_row, rows, panel, steps, sums);
  if constexpr (kHasNarrowTiles) {
    if (rows > kNarrowHeight) {
      return stream_halves<kNarrowHeight, true>(x, first_row, rows, panel, steps, sums);
    }
    if (rows > kStreamedHeight) {
      return with_height<kNarrowHeight>(rows, [&]<int Height>() {
        stream_halves<Height, false>(x, first_row, rows, panel, steps, sums);
      });
    }
  }
  auto run = [&](auto& tile, int row, auto& prefetch) INLINED {
    Reader weights = panel;
    for (int slice = 0, left = steps; left > 0; ++slice, left -= kSliceSteps) {
      tile.template accumulate<kSlice<Input>>(x.at(slice, first_row + row), weights,
                                              std::min(left, kSliceSteps), prefetch);
    }
  };
  stream_panel<kStreamedHeight>(position(panel), steps * Reader::kStepBytes, rows, sums, run);
}

template <int Bits, bool Small>
void multiply_panel(Staged<InputGroup> x, int first_row, int rows, Quantized<Bits, Small> panel,
                    int, Rows sums) {
  auto run = [&](auto& tile, int row, auto& prefetch) INLINED {
    auto weights = panel;
    const InputGroup* inputs = x.data + (first_row + row) * x.groups;
    for (size_t group = 0; group < x.groups; ++group) {
      weights.multiply(inputs + group, x.groups, tile, prefetch);
    }
  };
  stream_panel<decltype(panel)::kTallest>(panel.at, x.groups * panel.kGroupBytes, rows, sums, run);
}

void finish_panel(Rows sums, int first_row, int rows, int panel, const Finish& finish, Rows y) {
  const int width = finish.gated ? kPanel / 2 : kPanel;
  for (int row = first_row; row < first_row + rows; ++row) {
    // Rows lie too far apart for the hardware to foresee them.
    Prefetch(y[row], (kRowsAhead * y.stride + panel * width) * sizeof(float))
        .advance<kPanel * sizeof(float)>();
    auto total = [&](int column) {
      Floats value = load(sums[row - first_row] + column);
      if (finish.bias) value += load(finish.bias + panel * kPanel + column);
      if (finish.extra.data) value += load(finish.extra[row] + panel * kPanel + column);
      return value;
    };
    for (int column = 0; column < width; column += kLanes) {
      float* to = y[row] + panel * width + column;
      Floats value = activate(total(column), finish.activation);
      if (finish.gated) value *= gated_value(total(width + column), finish.activation);
      if (finish.cap > 0) value = soft_cap(value, finish.cap);
      if (finish.scale != 1) value *= finish.scale;
      store(to, finish.accumulate ? load(to) + value : value);
    }
  }
}

}  // namespace

template <class Input>
void Multiplier::run_as(Rows x, int rows, const Norm* norm, const Matrix& matrix,
                        const Finish& finish, Rows y) {
  const size_t width = round_up(matrix.inputs(), kPanel);
  const Staged<Input> staged(staged_, rows, matrix.inputs());
  const Rows lines{lines_.reserve<float>(pool_.threads() * width), width};
  pool_.for_rows(rows, [&](int row, int thread) {
    if (norm) norm->apply(x[row], lines[thread]);
    staged.put(row, norm ? lines[thread] : x[row], matrix.inputs());
  });

  // Rows are split as well when a narrow matrix has too few panels for the threads.
  const int panels = finish.panels.empty() ? matrix.panels() : finish.panels.size();
  const int wanted = ceil_div(8 * pool_.threads(), panels);
  const int bands = std::max(wanted, ceil_div(rows, kMostBandRows));
  const int band = std::max(8 * kTileRows, round_up(ceil_div(rows, bands), kTileRows));
  float* all_sums = sums_.reserve<float>(size_t(pool_.threads()) * band * kPanel);
  pool_.run(panels * ceil_div(rows, band), [&](int task, int thread) {
    const int panel = finish.panels.empty() ? task % panels : finish.panels[task % panels];
    const int first = task / panels * band;
    const int count = std::min(band, rows - first);
    const Rows sums{all_sums + size_t(thread) * band * kPanel, kPanel};
    matrix.read(panel, [&](auto reader) {
      // Input was chosen to suit the matrix, so the pairs that do not go together never occur.
      if constexpr (requires { multiply_panel(staged, first, count, reader, 0, sums); }) {
        multiply_panel(staged, first, count, reader, matrix.steps(), sums);
      }
    });
    finish_panel(sums, first, count, panel, finish, y);
  });
}

#define CAUSEWAY_PRODUCT(Input)                                                                 \
  template void Multiplier::run_as<Input>(Rows, int, const Norm*, const Matrix&, const Finish&, \
                                          Rows)

}  // namespace causeway
