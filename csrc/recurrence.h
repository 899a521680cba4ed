// Layers that remember a text in a state of fixed size: convolutions and the delta rule.
//
// A state takes in its tokens one at a time, in order, so chunking changes no bit. Draft tokens run
// on a copy of it, and their inputs are logged. The next step replays the accepted ones from there.
#pragma once

#include <memory>

#include "batch.h"
#include "functions.h"
#include "pool.h"

namespace causeway {

constexpr int kMostDrafts = 16;  // rows in a slot's log

// One layer's states. A cell holds one: the first cells are the slots', and the rest snapshots.
class States {
 public:
  States(int slots, int snapshots, size_t size, int inputs)
      : slots(slots),
        cells(slots + snapshots),
        size_(size),
        inputs_(inputs + kCacheLine),
        states_(cells * size * sizeof(float)),
        logs_(slots * kMostDrafts * inputs_ * sizeof(float)) {}

  float* operator[](int cell) const {
    return reinterpret_cast<float*>(states_.data()) + cell * size_;
  }

  float* logged(int slot, int position) const {
    return reinterpret_cast<float*>(logs_.data()) +
           (slot * kMostDrafts + position % kMostDrafts) * inputs_;
  }

  void copy(int from, int to) const;

  const int slots, cells;

 private:
  size_t size_, inputs_;
  Pages states_, logs_;
};

// y[t] = activation(bias + Σ weights[tap] · x[t - (taps - 1) + tap]), channel by channel.
struct Convolution {
  // weights: [taps, channels]. bias: [channels], or empty.
  Convolution(int slots, int snapshots, int taps, const std::vector<float>& weights,
              const std::vector<float>& bias, Activation activation);

  int taps, channels;
  std::vector<float> weights;  // [parts, taps and then the bias, channels of a part]
  Activation activation;
  std::shared_ptr<States> states;
};

// For each head, with a state S of [key_size, value_size]:
//
//   S = exp(g) S;   S += key ⊗ β (value - keyᵀ S);   y = queryᵀ S
//
// A row of inputs is | queries | keys | values |, and a row of gates | each head's β | its g |.
struct DeltaRule {
  // Without `corrects`, "- keyᵀ S" is left out and queries and keys are taken as they are, which is
  // Mamba-2. With it they are scaled to length 1 first, and queries to 1 / √key_size.
  // If `decays_by_key`, a head has a g for each row of S. If there are `rates`, gates come raw:
  // β = sigmoid(β), and g = rate · softplus(g + time_bias).
  DeltaRule(int slots, int snapshots, int key_heads, int heads, int key_size, int value_size,
            bool corrects, bool decays_by_key, std::vector<float> rates,
            std::vector<float> time_bias);

  int input_width() const { return 2 * key_heads * key_size + heads * value_size; }
  int gate_width() const { return heads * (1 + (decays_by_key ? key_size : 1)); }

  int key_heads, heads, key_size, value_size;
  bool corrects, decays_by_key;
  std::vector<float> rates, time_bias;
  std::shared_ptr<States> states;
};

class Recurrer {
 public:
  explicit Recurrer(Pool& pool) : pool_(pool) {}

  // Rows of inputs may be read up to a vector past their ends.
  void run(const Convolution& layer, std::span<const Token> tokens, Rows x, Rows y);
  void run(const DeltaRule& layer, std::span<const Token> tokens, Rows x, Rows gates, Rows y);

 private:
  struct Inputs;

  template <class Step>
  void walk(const States& states, int parts, size_t part_size, std::span<const Token> tokens,
            const Inputs& inputs, Rows y, Step step);

  Pool& pool_;
  Scratch copies_;
};

}  // namespace causeway
