// Running a model's operations over a batch.
#include "model.h"

#include <stdexcept>

namespace causeway {

Model::Model(std::shared_ptr<Pool> pool, bool exact, std::vector<Value> values,
             std::vector<Operation> operations, Register output, Norm norm,
             std::optional<Linear> head)
    : operators_(std::move(pool), exact),
      pool_(*operators_.pool),
      tokens_(operators_.tokens),
      values_(std::move(values)),
      operations_(std::move(operations)),
      output_(output),
      norm_(std::move(norm)),
      head_(std::move(head)),
      registers_(values_.size()),
      register_space_(values_.size()) {
  check();
  for (const Operation& operation : operations_) {
    const auto* attend = std::get_if<Attend>(&operation);
    Rope* rope = attend ? attend->layer.rope.get() : nullptr;
    if (rope && std::ranges::find(ropes_, rope) == ropes_.end()) ropes_.push_back(rope);
  }
}

void Model::forward(std::vector<Chunk> chunks, std::span<const Strided> looked_up,
                    std::span<const ImageRow> images, Strided embeddings) {
  operators_.begin(std::move(chunks), images);
  embeddings_ = embeddings;
  check_batch(looked_up_ = looked_up);
  for (int i = 0; i < std::ssize(values_); ++i) {
    const auto [whole, first, width] = values_[i];
    registers_[i] = whole == i ? reserve_rows(register_space_[i], tokens_.size(), width)
                               : Rows{registers_[whole].data + first, registers_[whole].stride};
  }
  for (Rope* rope : ropes_) rope->prepare(pool_, tokens_);
  for (const Operation& operation : operations_) {
    std::visit([&](const auto& op) { run(op); }, operation);
  }
}

Rows Model::logits(int first, int count, std::span<const int> panels) {
  if (!head_ || first < 0 || count < 1 || first + count > std::ssize(tokens_)) {
    throw std::out_of_range("the last step has no such outputs");
  }
  Rows logits = reserve_rows(logits_, count, head_->weight->outputs());
  for (int panel : panels) {
    if (panel < 0 || panel >= head_->weight->panels()) throw std::out_of_range("no such panel");
  }
  if (!panels.empty()) std::fill(logits[0], logits[count], -1e9f);
  project(*head_, std::span(tokens_).subspan(first, count), registers_[head_->source].from(first),
          logits, panels);
  return logits;
}

std::vector<float> Model::hidden(int output) const {
  if (output < 0 || output >= std::ssize(tokens_)) {
    throw std::out_of_range("the last step has no such output");
  }
  std::vector<float> state(norm_.width());
  norm_.apply(registers_[output_][output], state.data());
  return state;
}

void Model::run(const Embed& op) {
  const int size = width(op.target);
  const Rows lines = reserve_rows(lines_, pool_.threads(), size);
  pool_.for_rows(tokens_.size(), [&](int row, int thread) {
    const Token& token = tokens_[row];
    if (op.table) op.table->copy_row(op.by_position ? token.position : token.id, lines[thread]);
    const float* line =
        op.table ? lines[thread] : looked_up_[0].data + row * looked_up_[0].strides[0];
    const bool is_given = op.image_scale != 0 && token.image.embedding >= 0;
    if (is_given) line = embeddings_.data + token.image.embedding * embeddings_.strides[0];
    const float scale = is_given ? op.image_scale : op.scale;
    float* to = registers_[op.target][row];
    for (int i = 0; i < size; ++i) to[i] = line[i] * scale + (op.accumulate ? to[i] : 0);
  });
  if (!op.table) looked_up_ = looked_up_.subspan(1);
}

void Model::run(const Linear& op) {
  project(op, tokens_, registers_[op.source], registers_[op.target]);
}

void Model::run(const Attend& op) {
  operators_.attender.run(op.layer, tokens_, registers_[op.source], registers_[op.target]);
}

void Model::run(const Convolve& op) {
  operators_.recurrer.run(op.layer, tokens_, registers_[op.source], registers_[op.target]);
}

void Model::run(const Recur& op) {
  operators_.recurrer.run(op.layer, tokens_, registers_[op.source], registers_[op.gates],
                          registers_[op.target]);
}

void Model::run(const Elementwise& op) {
  const int size = width(op.source);
  const Rows lines = reserve_rows(lines_, pool_.threads(), size);
  pool_.for_rows(tokens_.size(), [&](int row, int thread) {
    float *x = registers_[op.source][row], *line = lines[thread], *to = registers_[op.target][row];
    if (op.norm) op.norm->apply(x, line, size);
    if (op.norm) x = line;
    if (op.gate) {
      const float* gate = registers_[*op.gate][row];
      for (int i = 0; i < size; i += kLanes) {
        const Floats raw = width(*op.gate) == 1 ? splat(*gate) : load(gate + i);
        store(line + i, load(x + i) * activate(raw, op.activation));
      }
      x = line;
    }
    for (int i = 0; i < size; ++i) to[i] = x[i] * op.scale + (op.accumulate ? to[i] : 0);
  });
}

// Only the chosen experts' weights are read, each once for all its rows. A row takes its experts in
// the order of their numbers, so its sum does not depend on the batch.
void Model::run(const Experts& op) {
  const int size = width(op.source);
  const Rows source = registers_[op.source], target = registers_[op.target];
  if (!op.accumulate) std::fill(target[0], target[tokens_.size()], 0.0f);
  route(op);
  for (size_t expert = 0; expert < routes_.size(); ++expert) {
    const auto& routes = routes_[expert];
    const auto& [widen, narrow] = op.experts[expert];
    const Rows x = registers_[widen.source], inner = registers_[widen.target],
               y = registers_[narrow.target];
    const auto rows = std::span(tokens_).first(routes.size());  // experts have no adapters
    pool_.for_rows(rows.size(),
                   [&](int at, int) { std::copy_n(source[routes[at].first], size, x[at]); });
    project(widen, rows, x, inner);
    project(narrow, rows, inner, y);
    pool_.for_rows(rows.size(), [&](int at, int) {
      const auto [row, weight] = routes[at];
      for (int i = 0; i < size; ++i) target[row][i] += weight * y[at][i];
    });
  }
}

void Model::route(const Experts& op) {
  const int count = op.experts.size();
  routes_.resize(count);
  for (auto& routes : routes_) routes.clear();
  std::vector<float> weights(count), ranks(count);
  std::vector<int> chosen(op.chosen);
  for (int row = 0; row < std::ssize(tokens_); ++row) {
    const float* scores = registers_[op.scores][row];
    const float highest = *std::max_element(scores, scores + count);
    float total = 0, of_chosen = 0;
    for (int expert = 0; expert < count; ++expert) {
      const float score = scores[expert];
      total += weights[expert] =
          op.sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - highest);
      ranks[expert] = (op.sigmoid ? weights[expert] : score) + op.preferences[expert];
    }
    for (int& expert : chosen) {
      expert = std::ranges::max_element(ranks) - ranks.begin();
      of_chosen += weights[expert];
      ranks[expert] = -kInfinity;
    }
    const float divisor = op.normalised ? of_chosen + 1e-6f * op.sigmoid : op.sigmoid ? 1 : total;
    for (int expert : chosen) {
      auto& routes = routes_[expert];
      // Scores that are not finite could name one expert twice, and give it more rows than exist.
      if (routes.empty() || routes.back().first != row) {
        routes.emplace_back(row, weights[expert] / divisor * op.scales[expert]);
      }
    }
  }
}

void Model::run(const KeepOutputs& op) {
  size_t kept = 0;
  for (size_t row = 0; row < tokens_.size(); ++row) {
    if (!tokens_[row].is_output()) continue;
    for (Register index : op.registers) {
      Rows rows = registers_[index];
      if (kept != row) std::copy_n(rows[row], width(index), rows[kept]);
    }
    tokens_[kept++] = tokens_[row];
  }
  tokens_.resize(kept);
  for (Rope* rope : ropes_) rope->prepare(pool_, tokens_);
}

void Model::project(const Linear& op, std::span<const Token> tokens, Rows x, Rows y,
                    std::span<const int> panels) {
  Finish finish{op.bias.empty() ? nullptr : op.bias.data(),
                adapt(op, tokens, x),
                op.activation,
                op.gated,
                op.cap,
                op.scale,
                op.accumulate,
                panels};
  operators_.multiplier.run(x, tokens.size(), op.norm ? &*op.norm : nullptr, *op.weight, finish, y);
}

// What each row's adapter adds to a product: zero for a row without one, nothing if none has.
Rows Model::adapt(const Linear& op, std::span<const Token> tokens, Rows x) {
  if (!op.adapters || op.adapters->by_adapter.empty()) return {nullptr, 0};
  const auto& factors = op.adapters->by_adapter;
  auto adapted = [&](const Token& token) { return factors.contains(token.chunk->adapter); };
  if (std::none_of(tokens.begin(), tokens.end(), adapted)) return {nullptr, 0};
  Rows extra = reserve_rows(extra_, tokens.size(), op.weight->outputs());
  for (size_t first = 0, end = 0; first < tokens.size(); first = end) {
    const int adapter = tokens[first].chunk->adapter;
    while (end < tokens.size() && tokens[end].chunk->adapter == adapter) ++end;
    if (!adapted(tokens[first])) {
      std::fill(extra[first], extra[end], 0.0f);
      continue;
    }
    const auto& [down, up] = factors.at(adapter);
    Rows ranks = reserve_rows(ranks_, end - first, down->outputs());
    operators_.multiplier.run(x.from(first), end - first, op.norm ? &*op.norm : nullptr, *down, {},
                              ranks);
    operators_.multiplier.run(ranks, end - first, nullptr, *up, {}, extra.from(first));
  }
  return extra;
}

}  // namespace causeway
