// A model is a list of operations over numbered registers. This file knows no model family.
#pragma once

#include <map>
#include <variant>

#include "attention.h"
#include "matmul.h"

namespace causeway {

// A register is an activation: [rows of the batch, its width] floats.
using Register = int;

// target (+)= scale * table[token or position]
struct Embed {
  Register target;
  std::shared_ptr<Matrix> table;
  float scale;
  bool by_position, accumulate;
};

// An adapter's change to a matrix: up · down, with its scale folded in.
using LowRank = std::pair<std::shared_ptr<Matrix>, std::shared_ptr<Matrix>>;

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
  std::map<int, LowRank> adapters;
};

struct Attend {
  Register source, target;
  AttentionLayer layer;
};

// target += norm(source)
struct AddNorm {
  Register source, target;
  Norm norm;
};

// target += Σ weight · expert(norm(source)), over the experts that the router scores highest.
struct Experts {
  Register source, target;
  Norm norm;
  std::shared_ptr<Matrix> router;
  std::vector<std::pair<Linear, Linear>> experts;  // the first's target is the second's source
  int chosen;
  bool normalised;  // the chosen experts' weights add up to 1
};

// Drops the rows that need no logits. After the last attention nothing else reads them.
struct KeepOutputs {
  std::vector<Register> registers;
};

using Operation = std::variant<Embed, Linear, Attend, AddNorm, Experts, KeepOutputs>;

class Model {
 public:
  // `operations` leave in `output` one row for each output of the batch. Unless `exact`, products
  // may round their inputs.
  Model(std::shared_ptr<Pool> pool, bool exact, std::vector<int> widths,
        std::vector<Operation> operations, Register output, Norm norm, std::optional<Linear> head);

  void forward(std::vector<Chunk> chunks);

  // Logits for some outputs of the last forward step; valid until the next call.
  Rows logits(int first, int count);

  // The last hidden state of one of those outputs: its row, after the last norm.
  std::vector<float> hidden(int output) const;

 private:
  void check(const Linear& op, bool is_head) const;
  void check(const Operation& operation) const;
  void check(const Chunk& chunk) const;

  void run(const Embed& op);
  void run(const Linear& op);
  void run(const Attend& op);
  void run(const AddNorm& op);
  void run(const Experts& op);
  void run(const KeepOutputs& op);
  void route(const Experts& op, Rows normed);
  void project(const Linear& op, std::span<const Token> tokens, Rows x, Rows y);
  Rows adapt(const Linear& op, std::span<const Token> tokens, Rows x);

  std::shared_ptr<Pool> pool_;
  std::vector<int> widths_;
  std::vector<Operation> operations_;
  Register output_;
  Norm norm_;
  std::optional<Linear> head_;
  std::vector<Rope*> ropes_;
  Multiplier multiplier_;
  Attender attender_;

  std::vector<Chunk> chunks_;
  std::vector<Token> tokens_;
  std::vector<Rows> registers_;
  std::vector<Scratch> register_space_;
  std::vector<std::vector<std::pair<int, float>>> routes_;  // each expert's rows, and their weights
  Scratch lines_, logits_, ranks_, extra_, normed_, scores_;
};

}  // namespace causeway
