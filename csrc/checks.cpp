// Everything that the kernels take for granted, checked once as a model or a batch comes in.
#include <stdexcept>

#include "model.h"

namespace causeway {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

bool fits(const std::optional<Norm>& norm, int width) {
  return !norm ||
         (norm->width() == width && (norm->bias.empty() || std::ssize(norm->bias) == width));
}

}  // namespace

void Model::check(const Linear& op, bool is_head) const {
  const Matrix& weight = *op.weight;
  const int written = weight.panels() * (op.gated ? kPanel / 2 : kPanel);
  require(widths_.at(op.source) == weight.inputs(), "a matrix does not fit its input");
  require(is_head || round_up(written, kPanel) == round_up(widths_.at(op.target), kPanel),
          "a matrix does not fit its output");
  require(op.bias.empty() || std::ssize(op.bias) == weight.panels() * kPanel,
          "a bias does not fit its matrix");
  require(fits(op.norm, weight.inputs()), "a norm does not fit its input");
  for (const auto& [adapter, factors] : op.adapters) {
    const auto& [down, up] = factors;
    require(down->inputs() == weight.inputs() && down->outputs() == up->inputs() &&
                up->outputs() == weight.outputs(),
            "an adapter does not fit its matrix");
  }
}

void Model::check(const Operation& operation) const {
  if (const auto* op = std::get_if<Linear>(&operation)) check(*op, false);
  if (const auto* op = std::get_if<Embed>(&operation)) {
    require(widths_.at(op->target) == op->table->inputs(), "an embedding has the wrong width");
  }
  if (const auto* op = std::get_if<AddNorm>(&operation)) {
    require(fits(op->norm, widths_.at(op->source)) && fits(op->norm, widths_.at(op->target)),
            "a norm does not fit its input");
  }
  if (const auto* op = std::get_if<Experts>(&operation)) {
    const int width = widths_.at(op->source), count = op->experts.size();
    require(widths_.at(op->target) == width, "experts do not fit their output");
    require(
        fits(op->norm, width) && op->router->inputs() == width && op->router->outputs() == count,
        "a router does not fit its experts");
    require(op->chosen > 0 && op->chosen <= count, "too many experts are chosen");
    for (const auto& [widen, narrow] : op->experts) {
      check(widen, false);
      check(narrow, false);
      require(widths_.at(widen.source) == width && widths_.at(narrow.target) == width &&
                  widen.target == narrow.source && widen.adapters.empty() &&
                  narrow.adapters.empty(),
              "an expert does not fit its registers");
    }
  }
  if (const auto* op = std::get_if<Attend>(&operation)) {
    const AttentionLayer& layer = op->layer;
    const int size = layer.cache->head_size, key_heads = layer.cache->heads;
    require(size <= kMaxHeadSize && layer.window >= 0, "heads are too large");
    require(layer.heads > 0 && layer.heads % key_heads == 0, "heads do not form equal groups");
    require(widths_.at(op->source) == (layer.heads + 2 * key_heads) * size &&
                widths_.at(op->target) == layer.heads * size,
            "attention does not fit its registers");
    require(!layer.rope || 2 * layer.rope->pairs() <= size, "RoPE is wider than a head");
    require((fits(layer.query_norm, size) || fits(layer.query_norm, layer.heads * size)) &&
                (fits(layer.key_norm, size) || fits(layer.key_norm, key_heads * size)),
            "a norm does not fit its heads");
    const Operation* begin = operations_.data();
    require(
        std::none_of(begin, &operation,
                     [](const auto& other) { return std::holds_alternative<KeepOutputs>(other); }),
        "attention needs every row");
  }
  if (const auto* op = std::get_if<KeepOutputs>(&operation)) {
    for (Register index : op->registers) require(widths_.at(index) > 0, "a register is empty");
  }
}

void Model::check(const Chunk& chunk) const {
  const int64_t count = chunk.tokens.size(), end = chunk.start + count;
  require(count > 0 && chunk.start >= 0, "a chunk is empty");
  require(chunk.outputs >= 0 && chunk.outputs <= count, "a chunk has more outputs than tokens");
  require(end <= std::ssize(chunk.blocks) * kBlock, "a chunk has too few blocks");
  const auto [lowest, highest] = std::ranges::minmax(chunk.blocks);
  for (const Operation& operation : operations_) {
    if (const auto* attend = std::get_if<Attend>(&operation)) {
      require(lowest >= 0 && highest < attend->layer.cache->blocks, "no such block");
    }
    const auto* embed = std::get_if<Embed>(&operation);
    if (!embed) continue;
    const int size = embed->table->outputs();
    require(embed->by_position ? end <= size
                               : std::all_of(chunk.tokens.begin(), chunk.tokens.end(),
                                             [&](int token) { return token >= 0 && token < size; }),
            "a token or position is outside its embedding table");
  }
}

}  // namespace causeway
