// Selection by thresholds: every filter is a few vector passes over the candidates.
#include "sampler.h"

#include <cfloat>
#include <stdexcept>

#include "functions.h"

namespace causeway {
namespace {

constexpr int kRun = 32;  // arrays are padded to this, with entries of no weight

template <class Term>
float total(int size, Term term) {
  constexpr int kStretch = 1024;  // summed apart, or a long tail of small terms would be lost
  double whole = 0;
  for (int first = 0; first < size; first += kStretch) {
    Floats lanes{};
    for (int i = first; i < std::min(size, first + kStretch); i += kLanes) lanes += term(i);
    whole += sum(lanes);
  }
  return whole;
}

float peak_of(const float* x, int size) {
  Floats peaks = splat(-kInfinity);
  for (int i = 0; i < size; i += kLanes) peaks = max(peaks, load(x + i));
  return largest(peaks);
}

// Calls visit(token) where x[token] >= floor, which the visitor may raise.
template <class Visit>
void scan(const float* x, int size, const float& floor, Visit visit) {
  for (int first = 0; first < size; first += kRun) {
    if (peak_of(x + first, kRun) < floor) continue;
    for (int token = first; token < first + kRun; ++token) {
      if (x[token] >= floor) visit(token);
    }
  }
}

bool likelier(const Weighted& a, const Weighted& b) {
  return a.second != b.second ? a.second > b.second : a.first < b.first;
}

// The `count` largest and any that tie with the last of them, largest first.
std::vector<Weighted> best(const float* x, int size, size_t count) {
  std::vector<Weighted> kept;
  float floor = -FLT_MAX;
  size_t room = 2 * count + 16;
  auto shrink = [&] {
    if (kept.size() <= count) return;
    std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end(), likelier);
    floor = kept[count - 1].second;
    std::erase_if(kept, [&](const Weighted& entry) { return entry.second < floor; });
    room = std::max(room, 2 * kept.size());
  };
  scan(x, size, floor, [&](int token) {
    kept.emplace_back(token, x[token]);
    if (kept.size() >= room) shrink();
  });
  shrink();
  std::sort(kept.begin(), kept.end(), likelier);
  return kept;
}

// A number in (0, 1) for each token. `runners/torch/noise.py` computes the same.
Floats noise(Words tokens, std::array<uint32_t, 2> key) {
  Words x = tokens;
  for (uint32_t part : key) {
    x ^= part;
    x = (x ^ x >> 16) * 0x21f0aaad;
    x = (x ^ x >> 15) * 0x735a2d97;
    x ^= x >> 15;
  }
  const Floats whole = __builtin_convertvector((Ints)(x >> 1), Floats);
  return min((whole + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
}

// The tokens that the filters have kept so far. The likeliest has surprise 0 and weight 1; a
// dropped one, weight 0.
class Candidates {
 public:
  void gather(const float* logits, int size, float peak, const Sampling& sampling) {
    tokens_.clear();
    surprise_.clear();
    auto admit = [&](int token) {
      tokens_.push_back(token);
      surprise_.push_back(logits[token]);
    };
    if (sampling.top_k > 0 && sampling.top_k < size) {
      for (const Weighted& entry : best(logits, size, sampling.top_k)) admit(entry.first);
    } else if (sampling.top_p < 1) {
      // Tokens below this floor together hold less than 1 - top_p, so none is in the nucleus.
      float mass =
          total(size, [&](int i) { return exp((load(logits + i) - peak) / sampling.temperature); });
      float floor = peak + sampling.temperature * std::log((1 - sampling.top_p) * mass / size);
      scan(logits, size, std::min(peak, floor), admit);
      weigh(peak, sampling.temperature);
      mass_ = mass;
      return;
    } else {
      surprise_.assign(logits, logits + size);
    }
    weigh(peak, sampling.temperature);
  }

  void keep_nucleus(float top_p) { keep_lowest(surprise_, top_p); }

  void keep_above(float min_p) {
    keep([&](int i) { return load(&weights_[i]) >= min_p; });
  }

  // Keeps the tokens whose surprise is nearest the mean.
  void keep_typical(float typical_p) {
    float mean =
        total(size(), [&](int i) { return load(&weights_[i]) * load(&surprise_[i]); }) / mass_;
    for (float& surprise : surprise_) surprise = std::abs(surprise - mean);
    keep_lowest(surprise_, typical_p);
  }

  // Gumbel-max: each token draws an exponential time, and the least time for its weight wins. A
  // draft that has the same key and like weights then mostly picks the same token.
  int choose(std::array<uint32_t, 2> key) {
    if (!tokens_.empty()) tokens_.resize(size());
    int chosen = 0;
    float best = 0;
    for (int first = 0; first < size(); first += kLanes) {
      const Words tokens = tokens_.empty() ? iota<Words>() + first : load<Words>(&tokens_[first]);
      const Floats uniform = noise(tokens, key), weights = load(&weights_[first]);
      if (largest(weights - best * uniform) <= 0) continue;  // a time is never below its uniform
      for (int lane = 0; lane < kLanes; ++lane) {
        const float score = weights[lane] / -std::log1p(-uniform[lane]);
        if (score > best) best = score, chosen = tokens[lane];
      }
    }
    return chosen;
  }

 private:
  int size() const { return weights_.size(); }

  // Turns the logits that surprise_ holds into surprises and weights.
  void weigh(float peak, float temperature) {
    surprise_.resize(round_up(surprise_.size(), kRun), -kInfinity);
    weights_.resize(surprise_.size());
    mass_ = total(size(), [&](int i) {
      Floats surprise = min((peak - load(&surprise_[i])) / temperature, splat(FLT_MAX));
      store(&surprise_[i], surprise);
      store(&weights_[i], exp(-surprise));
      return load(&weights_[i]);
    });
  }

  template <class Test>
  void keep(Test test) {
    mass_ = total(size(), [&](int i) {
      store(&weights_[i], test(i) ? load(&weights_[i]) : Floats{});
      return load(&weights_[i]);
    });
  }

  // Keeps the lowest keys that together hold `share` of the mass. Floats that are not negative are
  // ordered as their bits are, so bisecting the bits finds the exact limit.
  void keep_lowest(const std::vector<float>& keys, float share) {
    const float wanted = std::max(share * mass_, FLT_MIN);
    uint32_t low = 0, high = std::bit_cast<uint32_t>(FLT_MAX);
    while (low < high) {
      uint32_t middle = low + (high - low) / 2;
      float held = total(size(), [&](int i) {
        return load(&keys[i]) <= std::bit_cast<float>(middle) ? load(&weights_[i]) : Floats{};
      });
      held >= wanted ? high = middle : low = middle + 1;
    }
    keep([&](int i) { return load(&keys[i]) <= std::bit_cast<float>(low); });
  }

  std::vector<int> tokens_;  // empty when the candidates are the whole vocabulary
  std::vector<float> surprise_, weights_;
  float mass_ = 0;
};

// OpenAI's penalties, which count the reply's tokens alone.
void penalise_reply(std::span<const int> reply, const Sampling& sampling, float* logits, int size) {
  thread_local std::vector<int> counts;  // all zero between calls
  counts.resize(size);
  for (int token : reply) ++counts[token];
  for (int token : reply) {
    if (int count = std::exchange(counts[token], 0)) {
      float bias = -sampling.presence_penalty - count * sampling.frequency_penalty;
      logits[token] = std::min(logits[token] + bias, FLT_MAX);
    }
  }
}

// The logits after penalties, biases and bans: a copy if any applies.
const float* process(const float* logits, int size, const Query& query) {
  const Sequence& sequence = *query.sequence;
  const Sampling& sampling = sequence.sampling;
  const std::span<const int> text(sequence.tokens.data(), query.length);
  const std::span<const int> reply = text.subspan(std::min(sequence.prompt_length, query.length));

  thread_local std::vector<float> biased, copy;
  if (!query.biases.empty()) {
    biased.assign(logits, logits + size);
    for (auto [token, bias] : query.biases) biased[token] = std::min(biased[token] + bias, FLT_MAX);
    logits = biased.data();
  }
  float* edited = nullptr;
  auto edit = [&] {
    if (!edited) copy.assign(logits, logits + size);
    return edited = copy.data();
  };
  if (const float penalty = sampling.repetition_penalty; penalty != 1) {
    for (int token : text) {
      float logit = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
      if (logits[token] != -kInfinity) edit()[token] = std::clamp(logit, -FLT_MAX, FLT_MAX);
    }
  }
  for (auto [token, bias] : sampling.biases) {
    float& logit = edit()[token];
    logit = std::min(logit + bias, FLT_MAX);
  }
  if (sampling.presence_penalty != 0 || sampling.frequency_penalty != 0) {
    penalise_reply(reply, sampling, edit(), size);
  }
  if (std::ssize(reply) < sampling.min_new_tokens) {
    for (int token : sampling.end_tokens) edit()[token] = -kInfinity;
  }
  for (int first = 0; first < size && !query.allowed.empty(); first += kLanes) {
    uint32_t word = first / 32 < std::ssize(query.allowed) ? query.allowed[first / 32] : 0;
    Words bits = splat(word >> first % 32) & (1 << iota<Words>());
    float* lanes = edit() + first;
    store(lanes, bits != 0 ? load(lanes) : splat(-kInfinity));
  }
  return edited ? edited : logits;
}

int sample(const float* logits, int size, const Query& query) {
  thread_local Candidates candidates;
  const Sampling& sampling = query.sequence->sampling;
  logits = process(logits, size, query);
  const float peak = peak_of(logits, size);
  if (peak == -kInfinity) return kNoneAllowed;
  if (sampling.temperature == 0) return best(logits, size, 1).front().first;
  candidates.gather(logits, size, peak, sampling);
  if (sampling.top_p < 1) candidates.keep_nucleus(sampling.top_p);
  if (sampling.min_p > 0) candidates.keep_above(sampling.min_p);
  if (sampling.typical_p < 1) candidates.keep_typical(sampling.typical_p);
  return candidates.choose(query.key);
}

TokenOutput answer_one(float* logits, int vocabulary, const Query& query) {
  const int size = round_up(vocabulary, kRun);
  std::fill(logits + vocabulary, logits + size, 0.0f);
  if (total(size, [&](int i) { return load(logits + i) * 0.0f; }) != 0) return {kNotFinite};
  std::fill(logits + vocabulary, logits + size, -kInfinity);

  const int alternatives = query.sequence->alternatives;
  TokenOutput output{query.token ? *query.token : sample(logits, size, query)};
  if (output.token < 0 || (!query.token && alternatives < 0)) return output;
  const float peak = peak_of(logits, size), logit = logits[output.token];
  const float log_mass = std::log(total(size, [&](int i) { return exp(load(logits + i) - peak); }));
  output.logprob = logit - peak - log_mass;
  output.rank =
      1 + total(size, [&](int i) { return load(logits + i) > logit ? splat(1.0f) : Floats{}; });
  if (alternatives > 0) {
    output.alternatives = best(logits, size, alternatives);
    output.alternatives.resize(std::min(alternatives, vocabulary));
    for (Weighted& entry : output.alternatives) entry.second = entry.second - peak - log_mass;
  }
  return output;
}

void check(const Query& query, int vocabulary) {
  auto check_token = [&](int token) {
    if (token < 0 || token >= vocabulary) throw std::out_of_range("no such token");
  };
  if (query.token) return check_token(*query.token);
  const Sequence& sequence = *query.sequence;
  if (query.length < 0 || query.length > std::ssize(sequence.tokens)) {
    throw std::out_of_range("the sequence is not that long");
  }
  for (const auto* tokens : {&sequence.tokens, &sequence.sampling.end_tokens}) {
    std::for_each(tokens->begin(), tokens->end(), check_token);
  }
  for (const auto* biases : {&sequence.sampling.biases, &query.biases}) {
    for (const Weighted& bias : *biases) check_token(bias.first);
  }
}

}  // namespace

std::vector<TokenOutput> answer(Pool& pool, Rows logits, int vocabulary,
                                std::span<const Query> queries) {
  for (const Query& query : queries) check(query, vocabulary);
  std::vector<TokenOutput> outputs(queries.size());
  pool.run(queries.size(),
           [&](int row, int) { outputs[row] = answer_one(logits[row], vocabulary, queries[row]); });
  return outputs;
}

}  // namespace causeway
