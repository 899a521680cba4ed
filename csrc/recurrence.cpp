// A state is cut into parts that do not affect each other. A task walks one part through one chunk.
#include "recurrence.h"

#include <stdexcept>

#include "panel.h"

namespace causeway {
namespace {

constexpr int kChannels = 256;  // in a part of a convolution: [taps - 1, kChannels], oldest first
constexpr int kMaxKeySize = 512;
// A part of the delta rule is a panel of one head's columns, [key_size, kPanel]. It stays in the
// first-level cache from one token to the next.

// The first `count` lanes, and zeros for the rest.
INLINE Floats load_first(const float* from, int count) {
  return count <= 0 ? Floats{} : iota() < count ? load(from) : Floats{};
}

INLINE void store_first(float* to, Floats x, int count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
}

float inverse_length(const float* x, int size) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Floats value = load_first(x + i, size - i);
    squares = fma(value, value, squares);
  }
  return 1 / std::sqrt(sum(squares) + 1e-6f);
}

void step_delta_rule(const DeltaRule& layer, int head, int column, float* state, const float* x,
                     const float* gates, float* y) {
  const int size = layer.key_size, keys = layer.key_heads * size;
  const int columns = layer.value_size - column, place = head * layer.value_size + column;
  const float* query = x + head / (layer.heads / layer.key_heads) * size;
  const float *key = query + keys, *value = x + 2 * keys + place;

  float beta = gates[head];
  alignas(kVectorBytes) float decays[kMaxKeySize];
  const int decay_step = layer.decays_by_key;
  if (layer.decays_by_key) {
    const float* g = gates + layer.heads + head * size;
    for (int i = 0; i < size; i += kLanes) store(decays + i, exp(load(g + i)));
  } else {
    float g = gates[layer.heads + head];
    if (!layer.rates.empty()) {
      g += layer.time_bias[head];
      g = layer.rates[head] * (g > 20 ? g : std::log1p(std::exp(g)));
      beta = 1 / (1 + std::exp(-beta));
    }
    decays[0] = std::exp(g);
  }

  Floats update[kPanelVectors] = {}, result[kPanelVectors] = {};
  float key_scale = 1, query_scale = 1;
  if (layer.corrects) {
    key_scale = inverse_length(key, size);
    query_scale = inverse_length(query, size) / std::sqrt(float(size));
    for (int i = 0; i < size; ++i) {
      const Floats factor = splat(key[i] * decays[i * decay_step]);
      UNROLL for (int v = 0; v < kPanelVectors; ++v)
        update[v] = fma(factor, load(state + i * kPanel + v * kLanes), update[v]);
    }
  }
  UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const Floats wanted = load_first(value + v * kLanes, columns - v * kLanes);
    update[v] = (wanted - update[v] * key_scale) * (beta * key_scale);
  }
  for (int i = 0; i < size; ++i) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      float* at = state + i * kPanel + v * kLanes;
      const Floats next = fma(splat(key[i]), update[v], load(at) * decays[i * decay_step]);
      store(at, next);
      result[v] = fma(splat(query[i]), next, result[v]);
    }
  }
  for (int v = 0; y && v < kPanelVectors; ++v) {
    store_first(y + place + v * kLanes, result[v] * query_scale, columns - v * kLanes);
  }
}

}  // namespace

void States::copy(int from, int to) const {
  if (from < 0 || from >= cells || to < 0 || to >= cells) throw std::out_of_range("no such state");
  std::copy_n((*this)[from], size_, (*this)[to]);
}

Convolution::Convolution(int slots, int snapshots, int taps, const std::vector<float>& given,
                         const std::vector<float>& bias, Activation activation)
    : taps(taps), channels(given.size() / std::max(taps, 1)), activation(activation) {
  if (taps < 2 || channels < 1 || (!bias.empty() && std::ssize(bias) != channels)) {
    throw std::invalid_argument("a convolution's weights do not fit each other");
  }
  weights.resize(round_up(channels, kChannels) * (taps + 1));
  for (int channel = 0; channel < channels; ++channel) {
    float* to = &weights[channel / kChannels * (taps + 1) * kChannels + channel % kChannels];
    for (int tap = 0; tap < taps; ++tap) to[tap * kChannels] = given[tap * channels + channel];
    if (!bias.empty()) to[taps * kChannels] = bias[channel];
  }
  const size_t size = round_up(channels, kChannels) * (taps - 1);
  states = std::make_shared<States>(slots, snapshots, size, channels);
}

DeltaRule::DeltaRule(int slots, int snapshots, int key_heads, int heads, int key_size,
                     int value_size, bool corrects, bool decays_by_key, std::vector<float> rates,
                     std::vector<float> time_bias)
    : key_heads(key_heads),
      heads(heads),
      key_size(key_size),
      value_size(value_size),
      corrects(corrects),
      decays_by_key(decays_by_key),
      rates(std::move(rates)),
      time_bias(std::move(time_bias)) {
  const int raw = this->rates.size();
  if (std::min({key_heads, heads, key_size, value_size}) < 1 || heads % key_heads ||
      key_size > kMaxKeySize || (raw && raw != heads) || std::ssize(this->time_bias) != raw) {
    throw std::invalid_argument("a delta rule's sizes do not fit each other");
  }
  const size_t size = size_t(heads) * key_size * round_up(value_size, kPanel);
  states = std::make_shared<States>(slots, snapshots, size, input_width() + gate_width());
}

// A token's inputs come in up to two rows, which the log keeps side by side.
struct Recurrer::Inputs {
  Rows x;
  int width;
  Rows gates{nullptr, 0};
  int gate_width = 0;
};

// Calls step(part, state, x, gates, y) for each token. y is null for one that is replayed.
template <class Step>
void Recurrer::walk(const States& states, int parts, size_t part_size,
                    std::span<const Token> tokens, const Inputs& inputs, Rows y, Step step) {
  std::vector<int> first_rows;
  for_chunks(tokens, [&](int row, int) { first_rows.push_back(row); });
  float* copies = copies_.reserve<float>(pool_.threads() * part_size);
  pool_.run(first_rows.size() * parts, [&](int task, int thread) {
    const int first_row = first_rows[task / parts], part = task % parts;
    const Chunk& chunk = *tokens[first_row].chunk;
    const StateUse& use = chunk.state;
    float* state = states[use.slot] + part * part_size;
    if (use.from == 0) std::fill_n(state, part_size, 0.0f);
    for (int position = use.from; position < chunk.end(); ++position) {
      if (position == use.snapshot_at) {
        std::copy_n(state, part_size, states[use.snapshot] + part * part_size);
      }
      if (position == use.commit) {
        std::copy_n(state, part_size, copies + thread * part_size);
        state = copies + thread * part_size;
      }
      if (const int row = first_row + position - chunk.start; position >= chunk.start) {
        step(part, state, inputs.x[row], inputs.gates[row], y[row]);
      } else {
        const float* logged = states.logged(use.slot, position);
        step(part, state, logged, logged + inputs.width, nullptr);
      }
    }
  });
  for (size_t row = 0; row < tokens.size(); ++row) {
    const StateUse& use = tokens[row].chunk->state;
    if (tokens[row].position < use.commit) continue;
    float* to = states.logged(use.slot, tokens[row].position);
    std::copy_n(inputs.gates[row], inputs.gate_width, std::copy_n(inputs.x[row], inputs.width, to));
  }
}

void Recurrer::run(const Convolution& layer, std::span<const Token> tokens, Rows x, Rows y) {
  const int last = layer.taps - 1;
  auto step = [&](int part, float* state, const float* from, const float*, float* to) {
    const int first = part * kChannels, count = std::min(kChannels, layer.channels - first);
    const float* weights = &layer.weights[first * (layer.taps + 1)];
    for (int i = 0; i < count; i += kLanes) {
      const Floats newest = load_first(from + first + i, count - i);
      Floats total = fma(load(weights + last * kChannels + i), newest,
                         load(weights + layer.taps * kChannels + i));
      for (int tap = 0; tap < last; ++tap) {
        float* at = state + tap * kChannels + i;
        total = fma(load(weights + tap * kChannels + i), load(at), total);
        store(at, tap + 1 < last ? load(at + kChannels) : newest);
      }
      if (to) store_first(to + first + i, activate(total, layer.activation), count - i);
    }
  };
  walk(*layer.states, ceil_div(layer.channels, kChannels), last * kChannels, tokens,
       {x, layer.channels}, y, step);
}

void Recurrer::run(const DeltaRule& layer, std::span<const Token> tokens, Rows x, Rows gates,
                   Rows y) {
  const int panels = ceil_div(layer.value_size, kPanel);
  walk(*layer.states, layer.heads * panels, layer.key_size * kPanel, tokens,
       {x, layer.input_width(), gates, layer.gate_width()}, y,
       [&](int part, float* state, const float* from, const float* gate, float* to) {
         step_delta_rule(layer, part / panels, part % panels * kPanel, state, from, gate, to);
       });
}

}  // namespace causeway
