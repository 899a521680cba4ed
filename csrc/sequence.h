// What a runner's slot holds of one sequence. It is set up once, and each step adds to it.
#pragma once

#include <utility>
#include <vector>

namespace causeway {

using Weighted = std::pair<int, float>;  // a token, and a number about it

// How to choose a token. The fields apply in this order, which is transformers'.
struct Sampling {
  float repetition_penalty;
  std::vector<Weighted> biases;  // added; minus infinity forbids a token
  double presence_penalty, frequency_penalty;
  int min_new_tokens;  // until there are this many, `end_tokens` are forbidden
  std::vector<int> end_tokens;
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  float top_p, min_p, typical_p;
};

struct Sequence {
  Sampling sampling;
  int prompt_length;
  int alternatives;  // how many of the likeliest tokens to report; negative for no scores
  int adapter;       // 0 for the base model
  bool long_rope;
  int rope_shift;
  std::vector<int> tokens;
  std::vector<int> blocks;  // where its keys and values live
};

}  // namespace causeway
