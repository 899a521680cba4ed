// The kernels, with their working memory and the batch that they run on.
//
// A `Model` runs a whole program through these. The torch runner calls them one at a time, from
// transformers' code, with arrays of any layout.
#pragma once

#include <array>

#include "attention.h"
#include "matmul.h"
#include "recurrence.h"

namespace causeway {

// An array of [rows, heads, size] that Python owns. Strides count floats.
struct Strided {
  const float* data;
  std::array<int64_t, 3> shape, strides;
};

class Operators {
 public:
  // Unless `exact`, products may round their inputs.
  Operators(std::shared_ptr<Pool> pool, bool exact);

  void begin(std::vector<Chunk> chunks, std::span<const ImageRow> images);

  // These check their arguments against the batch. A result has a row for each token, with no gaps.
  void attend(const AttentionLayer& layer, std::span<const Strided> qkv, int value_size, float* y);
  void convolve(const Convolution& layer, const Strided& x, float* y);
  void recur(const DeltaRule& layer, std::span<const Strided> inputs, float* y);

  // These need no batch. x and y have the same size, and no gaps.
  void normalize(const Norm& norm, std::span<const float> x, float* y);
  void activate(Activation activation, std::span<const float> x, float* y);

  void check(const Cache& cache) const;
  void check(const States& states) const;

  const std::shared_ptr<Pool> pool;
  Multiplier multiplier;
  Attender attender;
  Recurrer recurrer;
  std::vector<Token> tokens;

 private:
  // Lays arrays side by side, with each head padded to `head_size` if that is given.
  Rows gather(std::span<const Strided> arrays, int width, int head_size = 0);

  std::vector<Chunk> chunks_;
  Scratch inputs_, outputs_;
};

// Rows with a spare line, which lets a kernel read a vector past a row's end, and staggers rows in
// the cache.
inline Rows reserve_rows(Scratch& scratch, size_t rows, int width) {
  size_t stride = round_up(width, kPanel) + kCacheLine / sizeof(float);
  return {scratch.reserve<float>(rows * stride), stride};
}

}  // namespace causeway
