// The checks of a model's operations, and of a batch.
#include "checks.h"

#include "model.h"

namespace causeway {
namespace {

bool fits(const std::optional<Norm>& norm, int width) {
  return !norm ||
         (norm->width() == width && (norm->bias.empty() || std::ssize(norm->bias) == width));
}

// Whether a norm fits each of some equal runs of a row.
bool divides(const std::optional<Norm>& norm, int width) {
  return !norm || (norm->width() > 0 && width % norm->width() == 0 && fits(norm, norm->width()));
}

}  // namespace

void check(const Chunk& chunk) {
  const int64_t count = chunk.tokens.size();
  require(count > 0 && chunk.start >= 0, "a chunk is empty");
  require(chunk.outputs >= 0 && chunk.outputs <= count, "a chunk has more outputs than tokens");
  require(chunk.start + count <= std::ssize(chunk.blocks) * kBlock, "a chunk has too few blocks");
}

void check(const AttentionLayer& layer) {
  const int size = layer.cache->head_size, key_heads = layer.cache->heads;
  require(size <= kMaxHeadSize && layer.window >= layer.chunked, "heads are too large");
  require(layer.heads > 0 && layer.heads % key_heads == 0, "heads do not form equal groups");
  require(!layer.rope || 2 * layer.rope->pairs() <= size, "RoPE is wider than a head");
  require(layer.sinks.empty() || std::ssize(layer.sinks) == layer.heads, "a head has no sink");
  require(divides(layer.query_norm, layer.heads * size) &&
              divides(layer.key_norm, key_heads * size) &&
              divides(layer.value_norm, key_heads * size),
          "a norm does not fit its heads");
}

void Model::check() const {
  for (int index = 0; index < std::ssize(values_); ++index) {
    const Value& value = values_[index];
    require(value.whole >= 0 && value.whole <= index && value.first >= 0 && value.width > 0 &&
                value.first + value.width <= width(value.whole),
            "a slice lies outside its register");
  }
  require(norm_.width() == width(output_), "the last norm does not fit");
  if (head_) check_product(*head_);
  bool has_every_row = true;
  for (const Operation& operation : operations_) {
    std::visit([&](const auto& op) { check(op); }, operation);
    const auto* attend = std::get_if<Attend>(&operation);
    require(has_every_row || !(states_of(operation) || (attend && attend->layer.stores)),
            "a layer with a memory needs every row");
    has_every_row &= !std::holds_alternative<KeepOutputs>(operation);
  }
}

void Model::check_product(const Linear& op) const {
  const Matrix& weight = *op.weight;
  require(width(op.source) == weight.inputs(), "a matrix does not fit its input");
  require(op.bias.empty() || std::ssize(op.bias) == weight.panels() * kPanel,
          "a bias does not fit its matrix");
  require(fits(op.norm, weight.inputs()), "a norm does not fit its input");
  require(!op.adapters || (op.adapters->inputs == weight.inputs() &&
                           round_up(op.adapters->outputs, kPanel) == weight.panels() * kPanel),
          "adapters do not fit their matrix");
}

void Model::check(const Linear& op) const {
  check_product(op);
  const int written = op.weight->panels() * (op.gated ? kPanel / 2 : kPanel);
  require(round_up(written, kPanel) == round_up(width(op.target), kPanel) &&
              values_[op.target].whole == op.target,
          "a matrix does not fit its output");
}

void Model::check(const Embed& op) const {
  require(width(op.target) > 0 && (!op.table || width(op.target) == op.table->inputs()),
          "an embedding has the wrong width");
}

void Model::check(const Elementwise& op) const {
  const int size = width(op.source);
  require(width(op.target) == size && divides(op.norm, size) &&
              (!op.gate || width(*op.gate) == size || width(*op.gate) == 1),
          "an elementwise operation does not fit its registers");
}

void Model::check(const Experts& op) const {
  const int size = width(op.source), count = op.experts.size();
  auto is_per_expert = [&](const auto& values) { return std::ssize(values) == count; };
  require(width(op.target) == size && values_[op.target].whole == op.target,
          "experts do not fit their output");
  require(width(op.scores) == count && is_per_expert(op.preferences) && is_per_expert(op.scales),
          "a router does not fit its experts");
  require(op.chosen > 0 && op.chosen <= count, "too many experts are chosen");
  for (const auto& [widen, narrow] : op.experts) {
    check(widen);
    check(narrow);
    require(width(widen.source) == size && width(narrow.target) == size &&
                widen.target == narrow.source && !widen.adapters && !narrow.adapters,
            "an expert does not fit its registers");
  }
}

void Model::check(const Attend& op) const {
  causeway::check(op.layer);
  require(width(op.source) == op.layer.input_width() &&
              width(op.target) == op.layer.heads * op.layer.cache->head_size,
          "attention does not fit its registers");
}

void Model::check(const Convolve& op) const {
  require(width(op.source) == op.layer.channels && width(op.target) == op.layer.channels,
          "a convolution does not fit its registers");
}

void Model::check(const Recur& op) const {
  require(width(op.source) == op.layer.input_width() && width(op.gates) == op.layer.gate_width() &&
              width(op.target) == op.layer.heads * op.layer.value_size,
          "a delta rule does not fit its registers");
}

void Model::check(const KeepOutputs& op) const {
  for (Register index : op.registers) require(width(index) > 0, "a register is empty");
}

void Model::check_batch(std::span<const Strided> looked_up) const {
  const auto& tokens = operators_.tokens;
  auto next = looked_up.begin();
  for (const Operation& operation : operations_) {
    if (const auto* attend = std::get_if<Attend>(&operation))
      operators_.check(*attend->layer.cache);
    if (const States* states = states_of(operation)) operators_.check(*states);
    const auto* embed = std::get_if<Embed>(&operation);
    if (embed && embed->image_scale != 0) {
      const bool fit = embeddings_.shape[2] == width(embed->target) && embeddings_.strides[2] == 1;
      for (const Token& token : tokens) {
        require(token.image.embedding < embeddings_.shape[0] * fit, "an image does not fit");
      }
    }
    if (embed && embed->table) {
      for (const Token& token : tokens) {
        const int row = embed->by_position ? token.position : token.id;
        require(row >= 0 && row < embed->table->outputs(),
                "a token or position is outside its embedding table");
      }
    } else if (embed) {
      require(next != looked_up.end() && next->shape[0] == std::ssize(tokens) &&
                  next->shape[2] == width(embed->target) && next->strides[2] == 1,
              "a table's rows do not fit the batch");
      ++next;
    }
  }
}

}  // namespace causeway
