// RMS and layer normalisation of one row.
#pragma once

#include <cmath>
#include <vector>

#include "simd.h"

namespace causeway {

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // empty for none
  float epsilon;
  bool centred;  // layer norm subtracts the mean; RMS norm does not

  int width() const { return weight.size(); }

  // `to` may be `x`.
  void apply(const float* x, float* to) const {
    float mean = centred ? average(x, [](auto value) { return value; }) : 0;
    float variance = average(x, [&](auto value) { return (value - mean) * (value - mean); });
    float scale = 1 / std::sqrt(variance + epsilon);
    for (int i = 0; i < width(); ++i) to[i] = (x[i] - mean) * scale * weight[i];
    for (size_t i = 0; i < bias.size(); ++i) to[i] += bias[i];
  }

  // To each run of a longer row, such as each head.
  void apply(const float* x, float* to, int length) const {
    for (int i = 0; i < length; i += width()) apply(x + i, to + i);
  }

 private:
  template <class Term>
  float average(const float* x, Term term) const {
    Floats lanes{};
    int i = 0;
    for (; i + kLanes <= width(); i += kLanes) lanes += term(load(x + i));
    float total = sum(lanes);
    for (; i < width(); ++i) total += term(x[i]);
    return total / width();
  }
};

}  // namespace causeway
