// The layouts in which the right-hand side of a product is stored, and a reader for each.
//
// A panel is 32 output columns, stored input by input, so that it is read as one forward stream.
// Weight matrices are cut into panels, and so are the keys and values of the cache. A reader
// advances a step (4 inputs) at a time and hands out the weights in order of input, as either
//
//   floats(visit): visit(input, vector, Floats)  weights of one input
//   pairs(visit):  visit(pair, vector, Words)    bf16 weights of two inputs, for the dot
//   instruction
//
// where `vector` counts across the panel's columns.
#pragma once

#include <type_traits>

#include "simd.h"

namespace causeway {

constexpr int kPanel = 32;
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kStep = 4;
constexpr int kStepWeights = kStep * kPanel;

// float or F16:   input 0: | c0 c1 ... c31 |  input 1: | c0 c1 ... c31 |  ...
template <class T>
struct Plain {
  using Element = T;
  static constexpr int kStepBytes = kStepWeights * sizeof(T);
  static constexpr int index(int input, int column) { return input * kPanel + column; }

  const T* at;

  template <class Visit>
  INLINE void floats(Visit visit) {
    UNROLL for (int i = 0; i < kStep * kPanelVectors; ++i) {
      visit(i / kPanelVectors, i % kPanelVectors, widen(at + i * kLanes));
    }
    at += kStepWeights;
  }
};

// A bf16 is the top half of a float, so a shift and a mask take a pair apart.
template <class Reader, class Visit>
INLINE void split_pairs(Reader& reader, Visit visit) {
  reader.pairs([&](int pair, int vector, Words weights) INLINED {
    visit(2 * pair, vector, (Floats)(weights << 16));
    visit(2 * pair + 1, vector, (Floats)(weights & 0xffff0000));
  });
}

// bf16, two inputs to a lane:   inputs 0, 1: | c0 c0 c1 c1 ... c31 c31 |  inputs 2, 3: | ... |
struct Paired {
  using Element = Bf16;
  static constexpr int kStepBytes = kStepWeights * sizeof(Bf16);
  static constexpr int index(int input, int column) {
    return (input / 2 * kPanel + column) * 2 + input % 2;
  }

  const Bf16* at;

  template <class Visit>
  INLINE void pairs(Visit visit) {
    UNROLL for (int i = 0; i < kStep / 2 * kPanelVectors; ++i) {
      visit(i / kPanelVectors, i % kPanelVectors, load<Words>(at + 2 * i * kLanes));
    }
    at += kStepWeights;
  }

  template <class Visit>
  INLINE void floats(Visit visit) {
    split_pairs(*this, visit);
  }
};

// A weight of a Compact panel whose high byte is not in the panel's table.
struct Exception {
  int32_t step;
  uint16_t index;  // within the step, as Paired counts
  uint16_t value;
};

// Paired, without loss, in 12 bits a weight. Nearly all of a trained panel's high bytes (the sign
// and most of the exponent) are among 16 values, so each is stored as an index into a table. Three
// vectors hold four vectors of Paired:
//
//   | low bytes of 0 and 1 | low bytes of 2 and 3 | indices: 0 and 1 in bits 0-3, 2 and 3 in 4-7 |
//
// The bytes of two vectors alternate in runs of 8, which is the order that `zip` undoes.
struct Compact {
  static constexpr int kStepBytes = kStepWeights * 3 / 2;
  static constexpr int kVectorWeights = kVectorBytes / 2;

  Bytes table;
  const uint8_t* at;
  const Exception* exception;  // in order of step, ended by one that is never reached
  int step = 0;

  template <class Visit>
  INLINE void pairs(Visit visit) {
    constexpr int kVectors = kStepWeights / kVectorWeights;
    Shorts weights[kVectors];
    UNROLL for (int i = 0; i < kVectors; i += 4, at += 3 * kVectorBytes) {
      Bytes indices = load<Bytes>(at + 2 * kVectorBytes);
      UNROLL for (int half = 0; half < 2; ++half) {
        Bytes low = load<Bytes>(at + half * kVectorBytes);
        Bytes high = look_up(table, (Bytes)((Words)indices >> 4 * half & 0x0f0f0f0f));
        weights[i + 2 * half] = zip<false>(low, high);
        weights[i + 2 * half + 1] = zip<true>(low, high);
      }
    }
    // Patched before the multiply: a correction added afterwards would change the sum's bits.
    for (; __builtin_expect(exception->step == step, false); ++exception) {
      UNROLL for (int i = 0; i < kVectors; ++i) {
        uint16_t lane = exception->index - i * kVectorWeights;
        weights[i] = iota<Shorts>() == lane ? exception->value - Shorts{} : weights[i];
      }
    }
    ++step;
    UNROLL for (int i = 0; i < kVectors; ++i) {
      visit(i / kPanelVectors, i % kPanelVectors, (Words)weights[i]);
    }
  }

  template <class Visit>
  INLINE void floats(Visit visit) {
    split_pairs(*this, visit);
  }
};

// The layout that inputs of a type multiply with no conversion.
template <class Input>
using Unpacked = std::conditional_t<std::is_same_v<Input, Bf16>, Paired, Plain<float>>;

// Copies the next `steps` of a panel into that layout.
template <class Input, class Reader>
INLINE void unpack(Reader& reader, int steps, Input* to) {
  for (int step = 0; step < steps; ++step, to += kStepWeights) {
    if constexpr (std::is_same_v<Input, Bf16>) {
      reader.pairs([&](int pair, int vector, Words weights)
                       INLINED { store(to + Paired::index(2 * pair, vector * kLanes), weights); });
    } else {
      reader.floats([&](int input, int vector, Floats weights) INLINED {
        store(to + Plain<float>::index(input, vector * kLanes), weights);
      });
    }
  }
}

}  // namespace causeway
