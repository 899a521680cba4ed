// From a row of logits to a token and its log-probability, without ever sorting the vocabulary.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "pool.h"

namespace causeway {

using Weighted = std::pair<int, float>;  // a token, and a number about it

// How to choose a token. The fields apply in this order, which is transformers'.
struct Draw {
  std::vector<int> repeated;
  float repetition_penalty;
  std::vector<Weighted> biases;   // added; minus infinity forbids a token
  std::vector<uint32_t> allowed;  // if not empty, a bit for each token that may be drawn
  float temperature;              // 0 is greedy
  int top_k;                      // 0 is off
  float top_p, min_p, typical_p;
  double uniform;  // in [0, 1): all the randomness there is
};

struct Query {
  std::optional<Draw> draw;  // without one, `token` is scored
  int token;
  int alternatives;  // how many of the likeliest tokens to report; negative for no scores at all
};

// Tokens that stand for a failure.
constexpr int kNotFinite = -1, kNoneAllowed = -2;

// Scores are of the model's own distribution, before any penalty or filter.
struct Pick {
  int token;
  float logprob = 0;
  int rank = 0;  // 1 for the likeliest
  std::vector<Weighted> alternatives{};
};

// Answers a query for each row. Rows must be writable up to a multiple of 32 floats.
std::vector<Pick> pick(Pool& pool, Rows logits, int vocabulary, std::span<const Query> queries);

}  // namespace causeway
