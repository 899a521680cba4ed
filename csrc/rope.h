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
  Rope(std::vector<float> frequencies, float scale)
      : frequencies_(std::move(frequencies)), scale_(scale) {}

  int pairs() const { return frequencies_.size(); }

  // The angle is rounded to float before its sine is taken, as it was when the model was trained.
  void prepare(Pool& pool, std::span<const Token> tokens) {
    turns_ = {space_.reserve<float>(tokens.size() * 2 * pairs()), size_t(2 * pairs())};
    pool.for_rows(tokens.size(), [&](int row, int) {
      for (int i = 0; i < pairs(); ++i) {
        float angle = float(tokens[row].position) * frequencies_[i];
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
  std::vector<float> frequencies_;
  float scale_;
  Scratch space_;
  Rows turns_{};  // [rows, cosines then sines]
};

}  // namespace causeway
