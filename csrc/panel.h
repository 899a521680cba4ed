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

#include <algorithm>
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
    visit(2 * pair + 1,
          [&](int vector) INLINED { return (Floats)masked<0xffff0000>(weights(vector)); });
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

// Paired in 12 bits a weight. Nearly all of a trained panel's high bytes (the sign and most of the
// exponent) are among 16 values, so each is stored as an index into a table. Three vectors hold
// four vectors of Paired:
//
//   | low bytes of 0 and 1 | low bytes of 2 and 3 | indices: 0 and 1 in bits 0-3, 2 and 3 in 4-7 |
//
// The bytes of two vectors alternate in runs of 8, which is the order that `zip` undoes.
struct Indexed {
  static constexpr int kStepBytes = kStepWeights * 3 / 2;
  static constexpr int kVectorWeights = kVectorBytes / 2;

  Bytes table;
  const uint8_t* at;

  template <class Visit>
  INLINE void pairs(Visit visit) {
    UNROLL for (int pair = 0; pair < kStep / 2; ++pair) {
      visit(pair, [&](int vector) INLINED { return decode(pair * kPanelVectors + vector); });
    }
    at += kStepBytes;
  }

  template <class Visit>
  INLINE void floats(Visit visit) {
    split_pairs(*this, visit);
  }

 private:
  // The compiler shares the work that neighbouring vectors have in common.
  INLINE Words decode(int vector) const {
    const uint8_t* unit = at + vector / 4 * 3 * kVectorBytes;
    const int half = vector / 2 % 2;
    Bytes low = load<Bytes>(unit + half * kVectorBytes);
    Words indices = masked<0x0f0f0f0f>(load<Words>(unit + 2 * kVectorBytes) >> 4 * half);
    Bytes high = look_up(table, (Bytes)indices);
    return (Words)(vector % 2 ? zip<true>(low, high) : zip<false>(low, high));
  }
};

// A weight whose high byte is not in its panel's table.
struct Exception {
  int32_t step;
  uint16_t index;  // within the step, as Paired counts
  uint16_t value;
};
constexpr Exception kNoMoreExceptions{INT32_MAX, 0, 0};

// Indexed with its exceptions, which makes it lossless.
struct Compact {
  static constexpr int kStepBytes = Indexed::kStepBytes;

  Indexed indexed;
  const Exception* exception;  // in order of step
  int step = 0;
};

// Cuts the next `steps` of a panel into runs, and calls visit(reader, steps) on each.
template <class Reader, class Visit>
INLINE void for_runs(Reader& panel, int steps, Visit visit) {
  visit(panel, steps);
}

// The inner loop never looks for exceptions: a step that has any is a run of its own. They are put
// in before the multiply, as a correction added afterwards would change the sum's bits.
template <class Visit>
INLINE void for_runs(Compact& panel, int steps, Visit visit) {
  for (const int end = panel.step + steps;; ++panel.step) {
    const int plain_end = std::min(end, panel.exception->step);
    visit(panel.indexed, plain_end - panel.step);
    if ((panel.step = plain_end) == end) return;

    alignas(kVectorBytes) Bf16 patched[kStepWeights];
    panel.indexed.pairs([&](int pair, auto weights) INLINED {
      UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        store(patched + Paired::index(2 * pair, vector * kLanes), weights(vector));
      }
    });
    for (; panel.exception->step == panel.step; ++panel.exception) {
      patched[panel.exception->index] = Bf16(panel.exception->value);
    }
    Paired paired{patched};
    visit(paired, 1);
  }
}

// Where a reader has got to in memory.
template <class Reader>
INLINE const void* position(const Reader& panel) {
  if constexpr (std::is_same_v<Reader, Compact>) {
    return panel.indexed.at;
  } else {
    return panel.at;
  }
}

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

// Stores one input's weights, or some vectors of them, in a step of the `Unpacked` layout.
template <int First = 0, int Vectors = kPanelVectors, class Input>
INLINE void store_weights(Input* step, int input, auto weights) {
  UNROLL for (int vector = First; vector < First + Vectors; ++vector) {
    store(step + Unpacked<Input>::index(input, vector * kLanes), weights(vector));
  }
}

// Copies the next `steps` of a panel into the layout that suits a type of input.
template <class Input, class Reader>
INLINE void unpack(Reader& reader, int steps, Input* to) {
  for_runs(reader, steps, [&](auto& run, int count) INLINED {
    for (int step = 0; step < count; ++step, to += kStepWeights) {
      read_step<Input>(run, [&](int i, auto weights) INLINED { store_weights(to, i, weights); });
    }
  });
}

}  // namespace causeway
