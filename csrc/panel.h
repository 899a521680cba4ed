// The layouts in which the right-hand side of a product is stored, and a reader for each.
//
// A panel is 32 output columns, stored input by input, so that it is read as one forward stream.
// Weight matrices are cut into panels, and so are the keys and values of the cache. A reader
// advances a step (4 inputs) at a time and hands out the weights in order of input, as either
//
//   floats(visit): visit(input, weights)  the weights of one input, as Floats
//   pairs(visit):  visit(pair, weights)   those of two, as Words of bf16 for the dot instruction
//
// where weights(vector) gives a vector's worth of the panel's columns.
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
    UNROLL for (int input = 0; input < kStep; ++input) {
      visit(input, [&](int vector) INLINED { return widen(at + index(input, vector * kLanes)); });
    }
    at += kStepWeights;
  }
};

// A bf16 is the top half of a float, so a shift and a mask take a pair apart.
template <class Reader, class Visit>
INLINE void split_pairs(Reader& reader, Visit visit) {
  reader.pairs([&](int pair, auto weights) INLINED {
    visit(2 * pair, [&](int vector) INLINED { return (Floats)(weights(vector) << 16); });
    visit(2 * pair + 1, [&](int vector) INLINED { return (Floats)(weights(vector) & 0xffff0000); });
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
    UNROLL for (int pair = 0; pair < kStep / 2; ++pair) {
      visit(pair,
            [&](int vector) INLINED { return load<Words>(at + index(2 * pair, vector * kLanes)); });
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
    UNROLL for (int pair = 0; pair < kStep / 2; ++pair) {
      visit(pair,
            [&](int vector) INLINED { return (Words)weights[pair * kPanelVectors + vector]; });
    }
  }

  template <class Visit>
  INLINE void floats(Visit visit) {
    split_pairs(*this, visit);
  }
};

// Whether a reader can hand out weights for inputs of a type.
template <class Reader, class Input>
concept Reads = requires { Reader::kStepBytes; } &&
                (std::is_same_v<Input, float> ||
                 (std::is_same_v<Input, Bf16> &&
                  (std::is_same_v<Reader, Paired> || std::is_same_v<Reader, Compact>)));

// The layout that inputs of a type multiply with no conversion.
template <class Input>
using Unpacked = std::conditional_t<std::is_same_v<Input, Bf16>, Paired, Plain<float>>;

// Calls visit(input, weights) for a step, with the weights in the form that suits a type of input.
template <class Input, class Reader, class Visit>
INLINE void read_step(Reader& reader, Visit visit) {
  if constexpr (std::is_same_v<Input, Bf16>) {
    reader.pairs([&](int pair, auto weights) INLINED { visit(2 * pair, weights); });
  } else {
    reader.floats(visit);
  }
}

// Copies the next `steps` of a panel into the layout that suits a type of input.
template <class Input, class Reader>
INLINE void unpack(Reader& reader, int steps, Input* to) {
  for (int step = 0; step < steps; ++step, to += kStepWeights) {
    read_step<Input>(reader, [&](int input, auto weights) INLINED {
      UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        store(to + Unpacked<Input>::index(input, vector * kLanes), weights(vector));
      }
    });
  }
}

}  // namespace causeway
