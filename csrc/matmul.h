// Rows of activations times a weight matrix, with the steps on either side fused in.
#pragma once

#include <span>

#include "functions.h"
#include "matrix.h"
#include "norm.h"

namespace causeway {

// What becomes of a finished sum, in this order.
struct Finish {
  const float* bias = nullptr;  // padded to whole panels
  Rows extra{nullptr, 0};       // added row by row: an adapter's contribution
  Activation activation = Activation::kNone;
  bool gated = false;  // a panel is 16 gates, then their 16 values, and yields 16 outputs
  float cap = 0;       // soft cap; 0 for none
  float scale = 1;
  bool accumulate = false;        // add to the destination: a residual connection
  std::span<const int> panels{};  // if not empty, the only ones that are computed
};

class Multiplier {
 public:
  // Unless `exact`, inputs are rounded to bf16 where the CPU multiplies those faster.
  Multiplier(Pool& pool, bool exact) : pool_(pool), exact_(exact) {}

  // y = finish(norm(x) · matrixᵀ). Writes whole panels, so rows of y are padded to them.
  void run(Rows x, int rows, const Norm* norm, const Matrix& matrix, const Finish& finish, Rows y);

 private:
  template <class Input>
  void run_as(Rows x, int rows, const Norm* norm, const Matrix& matrix, const Finish& finish,
              Rows y);

  Pool& pool_;
  bool exact_;
  Scratch staged_, lines_, sums_;
};

}  // namespace causeway
