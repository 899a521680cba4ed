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

// Our own: Lloyd's algorithm on bell-shaped groups whose largest weight is -32.
constexpr Levels kLevels = {-32, -25, -19, -15, -11, -8, -5, -3, 0, 3, 5, 8, 12, 16, 21, 27};

// A table whose levels all lie from -32 to 31 is multiplied by `dot_small_bytes`.
constexpr bool is_small(const Levels& levels) {
  return std::ranges::all_of(levels, [](int level) { return level >= -32 && level < 32; });
}

// One row's weights in one group, as a checkpoint saved them in 4 bits.
struct SavedGroup {
  uint8_t codes[kGroup / 2];  // two to a byte, the low half first
  float scale;
};

// One row's inputs in one group.
struct InputGroup {
  int8_t values[kGroup];
  float scale;
  int32_t offsets[2];  // cancel the bias that weights are stored with: any, and small ones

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
    const int total = std::isnan(scale) ? 0 : int(sum(totals));
    offsets[0] = -kByteBias * total;
    offsets[1] = -kSmallBias * total;
  }
};

template <int Bits, bool Small = false>
struct Quantized {
  static constexpr int kBias = Small ? kSmallBias : kByteBias;
  static constexpr int kScaleBytes = kPanel * sizeof(F16);
  static constexpr int kGroupBytes = kScaleBytes + kGroup * kPanel * Bits / 8;
  // A tile holds integer sums beside its floats, so it is half as tall. With AVX2 that is too
  // short, and a tall one takes a few vectors of columns at a time: one, if the weights need
  // decoding.
  static constexpr int kTallVectors = Bits / 4;
  static constexpr int kTallest = kPanelVectors == 4 ? 8 / kTallVectors : ceil_div(kTileRows, 2);

  const uint8_t* at;
  Bytes table{};  // of 4 bits: the levels plus kBias

  INLINE Floats scales(int vector) const {
    return widen(reinterpret_cast<const F16*>(at) + vector * kLanes);
  }

  // Signed weights plus kBias, four to a lane.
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
    return int8_t(biased - kBias) * group.scales(vector)[lane];
  }

  // rows: [Height, stride] groups.
  template <int Height>
  INLINE void multiply(const InputGroup* rows, size_t stride, Tile<Height>& tile,
                       PrefetchNextPanel& prefetch) {
    constexpr int kVectors = 2 * Height > kTileRows + 1 ? kTallVectors : kPanelVectors;
    prefetch.advance<kGroupBytes>();
    UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
      Ints exact[Height][kVectors];
      UNROLL for (int row = 0; row < Height; ++row) {
        UNROLL for (Ints& sum : exact[row])
          sum = rows[row * stride].offsets[Small] - Ints{};
      }
      constexpr int kSteps = Small ? 2 : 1;
      UNROLL for (int step = 0; step < kGroupSteps; step += kSteps) {
        UNROLL for (int vector = 0; vector < kVectors; ++vector) {
          const Bytes w = weights(step, first + vector);
          const Bytes next = weights(step + kSteps - 1, first + vector);
          UNROLL for (int row = 0; row < Height; ++row) {
            auto x = [&](int at) INLINED {
              return (Bytes)splat(load<uint32_t>(rows[row * stride].values + at * kStep));
            };
            Ints& sum = exact[row][vector];
            sum = Small ? dot_small_bytes(w, x(step), next, x(step + 1), sum)
                        : dot_bytes(w, x(step), sum);
          }
        }
        if constexpr (kVectors < kPanelVectors) asm volatile("" ::: "memory");  // hoist no inputs
      }
      UNROLL for (int vector = 0; vector < kVectors; ++vector) {
        const Floats scale = scales(first + vector);
        UNROLL for (int row = 0; row < Height; ++row) {
          Floats sum = __builtin_convertvector(exact[row][vector], Floats);
          Floats& total = tile.sums[row][first + vector];
          total = fma(sum, scale * rows[row * stride].scale, total);
        }
      }
    }
    at += kGroupBytes;
  }
};

// Rounds one group. weights: [kGroup, kPanel]. More `tries` take longer, and lose less.
template <int Bits>
void quantize_group(const float* weights, int tries, uint8_t* to);

}  // namespace causeway
