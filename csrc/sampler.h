// From a row of logits to a token and its log-probability, without ever sorting the vocabulary.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "pool.h"
#include "sequence.h"

namespace causeway {

// About the token that follows the first `length` of a sequence.
struct Query {
  const Sequence* sequence;
  int length;
  std::array<uint32_t, 2> key;    // all the randomness there is
  std::optional<int> token;       // to be scored; without one, a token is sampled
  std::vector<Weighted> biases;   // added before any penalty; minus infinity bans a token
  std::vector<uint32_t> allowed;  // if not empty, a bit for each token that may be
};

// Tokens that stand for a failure.
constexpr int kNotFinite = -1, kNoneAllowed = -2;

// Scores are of the model's own distribution, before any penalty or filter.
struct TokenOutput {
  int token;
  float logprob = 0;
  int rank = 0;  // 1 for the likeliest
  std::vector<Weighted> alternatives{};
};

// Answers a query for each row. Rows must be writable up to a multiple of 32 floats.
std::vector<TokenOutput> answer(Pool& pool, Rows logits, int vocabulary,
                                std::span<const Query> queries);

}  // namespace causeway
