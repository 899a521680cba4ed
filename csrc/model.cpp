// Running a model's operations over a batch.
#include "model.h"

#include <limits>
#include <stdexcept>

namespace causeway {
namespace {

Rows reserve_rows(Scratch& scratch, size_t rows, int width) {
  // The spare line lets a kernel read a vector past a row's end, and staggers rows in the cache.
  size_t stride = round_up(width, kPanel) + kCacheLine / sizeof(float);
  return {scratch.reserve<float>(rows * stride), stride};
}

}  // namespace

Model::Model(std::shared_ptr<Pool> pool, bool exact, std::vector<int> widths,
             std::vector<Operation> operations, Register output, Norm norm,
             std::optional<Linear> head)
    : pool_(std::move(pool)),
      widths_(std::move(widths)),
      operations_(std::move(operations)),
      output_(output),
      norm_(std::move(norm)),
      head_(std::move(head)),
      multiplier_(*pool_, exact),
      attender_(*pool_),
      registers_(widths_.size()),
      register_space_(widths_.size()) {
  if (norm_.width() != widths_.at(output_))
    throw std::invalid_argument("the last norm does not fit");
  if (head_) check(*head_, true);
  for (const Operation& operation : operations_) {
    check(operation);
    const auto* attend = std::get_if<Attend>(&operation);
    Rope* rope = attend ? attend->layer.rope.get() : nullptr;
    if (rope && std::find(ropes_.begin(), ropes_.end(), rope) == ropes_.end()) {
      ropes_.push_back(rope);
    }
  }
}

void Model::forward(std::vector<Chunk> chunks) {
  for (const Chunk& chunk : chunks) check(chunk);
  tokens_.clear();
  chunks_ = std::move(chunks);
  for (const Chunk& chunk : chunks_) {
    int position = chunk.start;
    for (int id : chunk.tokens) tokens_.push_back({&chunk, id, position++});
  }
  for (size_t i = 0; i < widths_.size(); ++i) {
    registers_[i] = reserve_rows(register_space_[i], tokens_.size(), widths_[i]);
  }
  for (Rope* rope : ropes_) rope->prepare(*pool_, tokens_);
  for (const Operation& operation : operations_) {
    std::visit([&](const auto& op) { run(op); }, operation);
  }
}

Rows Model::logits(int first, int count) {
  if (!head_ || first < 0 || count < 1 || first + count > std::ssize(tokens_)) {
    throw std::out_of_range("the last step has no such outputs");
  }
  Rows logits = reserve_rows(logits_, count, head_->weight->outputs());
  project(*head_, std::span(tokens_).subspan(first, count), registers_[head_->source].from(first),
          logits);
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
  const int width = op.table->inputs();
  Rows lines = reserve_rows(lines_, pool_->threads(), width);
  pool_->for_rows(tokens_.size(), [&](int row, int thread) {
    float *line = lines[thread], *to = registers_[op.target][row];
    op.table->copy_row(op.by_position ? tokens_[row].position : tokens_[row].id, line);
    for (int i = 0; i < width; ++i) to[i] = line[i] * op.scale + (op.accumulate ? to[i] : 0);
  });
}

void Model::run(const Linear& op) {
  project(op, tokens_, registers_[op.source], registers_[op.target]);
}

void Model::run(const Attend& op) {
  attender_.run(op.layer, tokens_, registers_[op.source], registers_[op.target]);
}

void Model::run(const AddNorm& op) {
  Rows lines = reserve_rows(lines_, pool_->threads(), op.norm.width());
  pool_->for_rows(tokens_.size(), [&](int row, int thread) {
    float *line = lines[thread], *to = registers_[op.target][row];
    op.norm.apply(registers_[op.source][row], line);
    for (int i = 0; i < op.norm.width(); ++i) to[i] += line[i];
  });
}

// Only the chosen experts' weights are read, each once for all its rows. A row takes its experts in
// the order of their numbers, so its sum does not depend on the batch.
void Model::run(const Experts& op) {
  const int width = op.norm.width();
  const Rows source = registers_[op.source], target = registers_[op.target],
             normed = reserve_rows(normed_, tokens_.size(), width);
  pool_->for_rows(tokens_.size(), [&](int row, int) { op.norm.apply(source[row], normed[row]); });
  route(op, normed);
  for (size_t expert = 0; expert < routes_.size(); ++expert) {
    const auto& routes = routes_[expert];
    const auto& [widen, narrow] = op.experts[expert];
    const Rows x = registers_[widen.source], inner = registers_[widen.target],
               y = registers_[narrow.target];
    const auto rows = std::span(tokens_).first(routes.size());  // experts have no adapters
    pool_->for_rows(rows.size(),
                    [&](int at, int) { std::copy_n(normed[routes[at].first], width, x[at]); });
    project(widen, rows, x, inner);
    project(narrow, rows, inner, y);
    pool_->for_rows(rows.size(), [&](int at, int) {
      const auto [row, weight] = routes[at];
      for (int i = 0; i < width; ++i) target[row][i] += weight * y[at][i];
    });
  }
}

void Model::route(const Experts& op, Rows normed) {
  const int count = op.experts.size();
  const Rows scores = reserve_rows(scores_, tokens_.size(), count);
  multiplier_.run(normed, tokens_.size(), nullptr, *op.router, {}, scores);
  routes_.resize(count);
  for (auto& routes : routes_) routes.clear();
  std::vector<std::pair<int, float>> chosen(op.chosen);
  for (int row = 0; row < std::ssize(tokens_); ++row) {
    float *score = scores[row], *end = score + count;
    const float highest = *std::max_element(score, end);
    float total = 0, of_chosen = 0;
    for (float* at = score; at < end; ++at) total += std::exp(*at - highest);
    for (auto& [expert, weight] : chosen) {
      expert = std::max_element(score, end) - score;
      of_chosen += weight = std::exp(score[expert] - highest);
      score[expert] = -std::numeric_limits<float>::infinity();
    }
    for (auto [expert, weight] : chosen) {
      auto& routes = routes_[expert];
      // Scores that are not finite could name one expert twice, and give it more rows than exist.
      if (routes.empty() || routes.back().first != row) {
        routes.emplace_back(row, weight / (op.normalised ? of_chosen : total));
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
      if (kept != row) std::copy_n(rows[row], widths_[index], rows[kept]);
    }
    tokens_[kept++] = tokens_[row];
  }
  tokens_.resize(kept);
}

void Model::project(const Linear& op, std::span<const Token> tokens, Rows x, Rows y) {
  Finish finish{op.bias.empty() ? nullptr : op.bias.data(),
                adapt(op, tokens, x),
                op.activation,
                op.gated,
                op.cap,
                op.scale,
                op.accumulate};
  multiplier_.run(x, tokens.size(), op.norm ? &*op.norm : nullptr, *op.weight, finish, y);
}

// What each row's adapter adds to a product: zero for a row without one, nothing if none has.
Rows Model::adapt(const Linear& op, std::span<const Token> tokens, Rows x) {
  auto adapted = [&](const Token& token) { return op.adapters.contains(token.chunk->adapter); };
  if (op.adapters.empty() || std::none_of(tokens.begin(), tokens.end(), adapted))
    return {nullptr, 0};
  Rows extra = reserve_rows(extra_, tokens.size(), op.weight->outputs());
  for (size_t first = 0, end = 0; first < tokens.size(); first = end) {
    const int adapter = tokens[first].chunk->adapter;
    while (end < tokens.size() && tokens[end].chunk->adapter == adapter) ++end;
    if (!adapted(tokens[first])) {
      std::fill(extra[first], extra[end], 0.0f);
      continue;
    }
    const auto& [down, up] = op.adapters.at(adapter);
    Rows ranks = reserve_rows(ranks_, end - first, down->outputs());
    multiplier_.run(x.from(first), end - first, op.norm ? &*op.norm : nullptr, *down, {}, ranks);
    multiplier_.run(ranks, end - first, nullptr, *up, {}, extra.from(first));
  }
  return extra;
}

}  // namespace causeway
