// A model is a list of operations over numbered registers. This file knows no model family.
#pragma once

#include <map>
#include <variant>

#include "operators.h"

namespace causeway {

// A register is an activation: [rows of the batch, its width] floats.
using Register = int;

// Where a register lies: some columns of the register `whole`, which may be itself.
struct Value {
  Register whole;
  int first, width;
};

// target (+)= scale * table[token or position]
struct Embed {
  Register target;
  std::shared_ptr<Matrix> table;  // null if it stays in its file, and each step brings its rows
  float scale;
  bool by_position, accumulate;
  float image_scale;  // of the embedding that an image's token is given instead; 0 if it takes none
};

// An adapter's change to a matrix: up · down, with its scale folded in.
using LowRank = std::pair<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>;

// A matrix's adapters, by number. A model and its self-draft share them, and they change between
// steps.
struct LowRanks {
  int inputs, outputs;
  std::map<int, LowRank> by_adapter{};
};

// target (+)= scale * activation(norm(source) · weightᵀ + bias)
struct Linear {
  Register source, target;
  std::shared_ptr<Matrix> weight;
  std::vector<float> bias;  // padded to whole panels; empty for none
  std::optional<Norm> norm;
  Activation activation;
  bool gated;
  float cap, scale;
  bool accumulate;
  std::shared_ptr<LowRanks> adapters;  // null if it can have none
};

struct Attend {
  Register source, target;
  AttentionLayer layer;
};

struct Convolve {
  Register source, target;
  Convolution layer;
};

struct Recur {
  Register source, target, gates;
  DeltaRule layer;
};

// target (+)= scale * norm(source) * activation(gate)
struct Elementwise {
  Register source, target;
  std::optional<Norm> norm;      // of each run of its own width
  std::optional<Register> gate;  // as wide as the source, or one number
  Activation activation;
  float scale;
  bool accumulate;
};

// target (+)= Σ weight · expert(source), over the experts that score highest.
struct Experts {
  Register source, target, scores;
  std::vector<std::pair<Linear, Linear>> experts;  // the first's target is the second's source
  int chosen;
  bool sigmoid;                    // weights are the scores' sigmoid, and otherwise their softmax
  bool normalised;                 // the chosen experts' weights add up to 1
  std::vector<float> preferences;  // added to each expert's weight, only to choose among them
  std::vector<float> scales;       // of each expert's weight, last of all
  bool accumulate;
};

// Drops the rows that need no logits. After the last layer with a memory, nothing reads them.
struct KeepOutputs {
  std::vector<Register> registers;
};

using Operation =
    std::variant<Embed, Linear, Attend, Convolve, Recur, Elementwise, Experts, KeepOutputs>;

inline const States* states_of(const Operation& operation) {
  if (const auto* op = std::get_if<Convolve>(&operation)) return op->layer.states.get();
  const auto* op = std::get_if<Recur>(&operation);
  return op ? op->layer.states.get() : nullptr;
}

class Model {
 public:
  // `operations` leave in `output` one row for each output of the batch. Unless `exact`, products
  // may round their inputs.
  Model(std::shared_ptr<Pool> pool, bool exact, std::vector<Value> values,
        std::vector<Operation> operations, Register output, Norm norm, std::optional<Linear> head);

  // `looked_up` has the batch's rows of each table that stays in its file.
  // `images` has a row for each token, or none, and refers to the rows of `embeddings`.
  void forward(std::vector<Chunk> chunks, std::span<const Strided> looked_up,
               std::span<const ImageRow> images, Strided embeddings);

  // Logits for some outputs of the last forward step; valid until the next call. If `panels`
  // are given, the tokens of all others are left as good as impossible.
  Rows logits(int first, int count, std::span<const int> panels);

  // The last hidden state of one of those outputs: its row, after the last norm.
  std::vector<float> hidden(int output) const;

 private:
  int width(Register index) const { return values_.at(index).width; }

  void check() const;
  void check(const Embed& op) const;
  void check(const Linear& op) const;
  void check(const Attend& op) const;
  void check(const Convolve& op) const;
  void check(const Recur& op) const;
  void check(const Elementwise& op) const;
  void check(const Experts& op) const;
  void check(const KeepOutputs& op) const;
  void check_product(const Linear& op) const;
  void check_batch(std::span<const Strided> looked_up) const;

  void run(const Embed& op);
  void run(const Linear& op);
  void run(const Attend& op);
  void run(const Convolve& op);
  void run(const Recur& op);
  void run(const Elementwise& op);
  void run(const Experts& op);
  void run(const KeepOutputs& op);
  void route(const Experts& op);
  void project(const Linear& op, std::span<const Token> tokens, Rows x, Rows y,
               std::span<const int> panels = {});
  Rows adapt(const Linear& op, std::span<const Token> tokens, Rows x);

  Operators operators_;
  Pool& pool_;
  std::vector<Token>& tokens_;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  Register output_;
  Norm norm_;
  std::optional<Linear> head_;
  std::vector<Rope*> ropes_;

  std::span<const Strided> looked_up_;
  Strided embeddings_{};
  std::vector<Rows> registers_;
  std::vector<Scratch> register_space_;
  std::vector<std::vector<std::pair<int, float>>> routes_;  // each expert's rows, and their weights
  Scratch lines_, logits_, ranks_, extra_;
};

}  // namespace causeway
