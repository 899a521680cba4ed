// Lossy weights of 8 or 4 bits, multiplied as integers.
//
// Along its inputs a panel is cut into groups of 32, with one scale for each column. A lane holds
// the four weights of one column in one step, which is what the integer dot instruction takes:
//
//   8 bits:  | 32 scales, f16 | step 0: c0 c0 c0 c0 c1 ... | step 1 | ... | step 7 |
//   4 bits:  | 32 scales, f16 | steps 0 and 1, in the low and high halves of each byte | ... |
//
// Inputs are rounded to 8 bits in the same groups, row by row. A group's sum is exact, and groups
// are added in order, so these products are batch-invariant too.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "tile.h"

namespace causeway {

constexpr int kGroup = 32;
constexpr int kGroupSteps = kGroup / kStep;

// What the 16 codes of a 4-bit matrix stand for.
using Levels = std::array<int8_t, 16>;

// Our own: Lloyd's algorithm on bell-shaped groups whose largest weight is -127.
constexpr Levels kLevels = {-127, -98, -77, -60, -46, -33, -21, -11,
                            0,    11,  22,  33,  47,  63,  82,  108};

// One row's weights in one group, as a checkpoint saved them in 4 bits.
struct SavedGroup {
  uint8_t codes[kGroup / 2];  // two to a byte, the low half first
  float scale;
};

// One row's inputs in one group.
struct InputGroup {
  int8_t values[kGroup];
  float scale;
  int32_t offset;  // cancels the bias that weights are stored with

  explicit InputGroup(const float* x) {
    Floats peaks{}, totals{}, faults{};
    for (int i = 0; i < kGroup; i += kLanes) {
      peaks = max(peaks, max(load(x + i), -load(x + i)));
      faults += load(x + i) * 0.0f;  // NaN if an input is not finite
    }
    const float peak = std::max(largest(peaks), 1e-30f);
    for (int i = 0; i < kGroup; i += kLanes) {
      Floats whole = round(load(x + i) * (127 / peak));
      store(values + i, __builtin_convertvector(__builtin_convertvector(whole, Ints), LaneBytes));
      totals += whole;
    }
    scale = peak / 127 + sum(faults);
    offset = std::isnan(scale) ? 0 : -kByteBias * int(sum(totals));
  }
};

template <int Bits>
struct Quantized {
  static constexpr int kScaleBytes = kPanel * sizeof(F16);
  static constexpr int kGroupBytes = kScaleBytes + kGroup * kPanel * Bits / 8;

  const uint8_t* at;
  Bytes table{};  // of 4 bits: the levels plus kByteBias

  INLINE Floats scales(int vector) const {
    return widen(reinterpret_cast<const F16*>(at) + vector * kLanes);
  }

  // Signed weights plus kByteBias, four to a lane.
  INLINE Bytes weights(int step, int vector) const {
    constexpr int kShare = 8 / Bits;  // steps to a byte
    Bytes stored =
        load<Bytes>(at + kScaleBytes + (step / kShare * kPanelVectors + vector) * kVectorBytes);
    if constexpr (Bits == 8) return stored;
    Bytes codes = (Bytes)((Words)stored >> step % 2 * 4 & 0x0f0f0f0f);
    return look_up(table, codes);
  }

  float weight(int input, int column) const {
    const Quantized group{at + input / kGroup * kGroupBytes, table};
    const int vector = column / kLanes, lane = column % kLanes;
    uint8_t biased = group.weights(input % kGroup / kStep, vector)[lane * kStep + input % kStep];
    return int8_t(biased - kByteBias) * group.scales(vector)[lane];
  }

  // rows: [Height, stride] groups.
  template <int Height>
  INLINE void multiply(const InputGroup* rows, size_t stride, Tile<Height>& tile,
                       PrefetchNextPanel& prefetch) {
    prefetch.advance<kGroupBytes>();
    Ints exact[Height][kPanelVectors];
    UNROLL for (int row = 0; row < Height; ++row) {
      UNROLL for (Ints& sum : exact[row])
        sum = rows[row * stride].offset - Ints{};
    }
    UNROLL for (int step = 0; step < kGroupSteps; ++step) {
      UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        Bytes w = weights(step, vector);
        UNROLL for (int row = 0; row < Height; ++row) {
          Words x = splat(load<uint32_t>(rows[row * stride].values + step * kStep));
          exact[row][vector] = dot_bytes(w, (Bytes)x, exact[row][vector]);
        }
      }
    }
    UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      UNROLL for (int row = 0; row < Height; ++row) {
        Floats sum = __builtin_convertvector(exact[row][vector], Floats);
        Floats& total = tile.sums[row][vector];
        total = fma(sum, scales(vector) * rows[row * stride].scale, total);
      }
    }
    at += kGroupBytes;
  }

  // Packs one group. weights: [kGroup, kPanel]
  static void pack(const float* weights, uint8_t* to);
};

}  // namespace causeway
