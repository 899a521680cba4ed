// Rotary position embeddings.
#pragma once

#include <cmath>
#include <span>

#include "batch.h"
#include "pool.h"

namespace causeway {

// Layers share one Rope, so a step computes its angles once.
class Rope {
 public:
  // `long_frequencies` are LongRoPE's, or empty. `parts` says which part of a position each
  // frequency takes, or is empty.
  Rope(std::vector<float> frequencies, std::vector<float> long_frequencies, float scale,
       std::vector<unsigned> parts)
      : frequencies_(std::move(frequencies)),
        long_frequencies_(std::move(long_frequencies)),
        scale_(scale),
        parts_(std::move(parts)) {
    parts_.resize(frequencies_.size());
    if (long_frequencies_.size() != frequencies_.size()) long_frequencies_ = frequencies_;
  }

  int pairs() const { return frequencies_.size(); }

  // The angle is rounded to float before its sine is taken, as it was when the model was trained.
  void prepare(Pool& pool, std::span<const Token> tokens) {
    turns_ = {space_.reserve<float>(tokens.size() * 2 * pairs()), size_t(2 * pairs())};
    pool.for_rows(tokens.size(), [&](int row, int) {
      const auto& frequencies = tokens[row].chunk->long_rope ? long_frequencies_ : frequencies_;
      for (int i = 0; i < pairs(); ++i) {
        float angle = float(tokens[row].image.rope[parts_[i] % 3]) * frequencies[i];
        turns_[row][i] = std::cos(angle) * scale_;
        turns_[row][pairs() + i] = std::sin(angle) * scale_;
      }
    });
  }

  // Dimension i turns with dimension i + pairs().
  void rotate(int row, float* head) const {
    const float *cos = turns_[row], *sin = cos + pairs();
    float* partner = head + pairs();
    for (int i = 0; i < pairs(); ++i) {
      float a = head[i], b = partner[i];
      head[i] = a * cos[i] - b * sin[i];
      partner[i] = b * cos[i] + a * sin[i];
    }
  }

 private:
  std::vector<float> frequencies_, long_frequencies_;
  float scale_;
  std::vector<unsigned> parts_;
  Scratch space_;
  Rows turns_{};  // [rows, cosines then sines]
};

}  // namespace causeway
