// Running one kernel at a time on arrays that Python owns.
#include "operators.h"

#include "checks.h"

namespace causeway {

Operators::Operators(std::shared_ptr<Pool> threads, bool exact)
    : pool(std::move(threads)), multiplier(*pool, exact), attender(*pool), recurrer(*pool) {}

void Operators::begin(std::vector<Chunk> chunks, std::span<const ImageRow> images) {
  tokens.clear();
  for (const Chunk& chunk : chunks) causeway::check(chunk);
  chunks_ = std::move(chunks);
  for (const Chunk& chunk : chunks_) {
    int position = chunk.start;
    for (int id : chunk.tokens) {
      const int rope = position + chunk.rope_shift;
      ImageRow image{-1, {rope, rope, rope}, {0, 0}};
      if (tokens.size() < images.size()) image = images[tokens.size()];
      for (int ahead : image.ahead) {
        require(ahead >= 0 && ahead < chunk.end() - position, "a chunk ends inside an image");
      }
      tokens.push_back({&chunk, id, position++, image});
    }
  }
}

void Operators::check(const Cache& cache) const {
  for (const Chunk& chunk : chunks_) {
    const auto [lowest, highest] = std::ranges::minmax(chunk.blocks);
    require(lowest >= 0 && highest < cache.blocks, "no such block");
  }
}

void Operators::check(const States& states) const {
  for (const Chunk& chunk : chunks_) {
    const StateUse& use = chunk.state;
    require(use.slot >= 0 && use.slot < states.slots, "no such slot");
    require(use.snapshot_at < 0 || (use.snapshot >= states.slots && use.snapshot < states.cells),
            "no such snapshot");
    require(use.from >= 0 && use.from <= std::min(chunk.start, use.commit) &&
                std::max(chunk.start - use.from, chunk.end() - use.commit) <= kMostDrafts,
            "a chunk does not follow its state");
  }
}

Rows Operators::gather(std::span<const Strided> arrays, int width, int head_size) {
  int64_t total = 0;
  for (const Strided& array : arrays) {
    require(array.shape[0] == std::ssize(tokens), "an array has no row for each token");
    require(!head_size || array.shape[2] <= head_size, "a head is too large");
    total += array.shape[1] * (head_size ? head_size : array.shape[2]);
  }
  require(total == width, "arrays do not fit their layer");
  const Rows rows = reserve_rows(inputs_, tokens.size(), width);
  pool->for_rows(tokens.size(), [&](int row, int) {
    float* to = rows[row];
    for (const auto& [data, shape, strides] : arrays) {
      for (int head = 0; head < shape[1]; ++head) {
        const float* from = data + row * strides[0] + head * strides[1];
        for (int i = 0; i < shape[2]; ++i) *to++ = from[i * strides[2]];
        if (head_size) to = std::fill_n(to, head_size - shape[2], 0.0f);
      }
    }
  });
  return rows;
}

void Operators::attend(const AttentionLayer& layer, std::span<const Strided> qkv, int value_size,
                       float* y) {
  causeway::check(layer);
  check(*layer.cache);
  const int size = layer.cache->head_size;
  require(value_size > 0 && value_size <= size, "values are larger than their cache");
  const Rows x = gather(qkv, layer.input_width(), size);
  const Rows padded = reserve_rows(outputs_, tokens.size(), layer.heads * size);
  attender.run(layer, tokens, x, padded);
  pool->for_rows(tokens.size(), [&](int row, int) {
    for (size_t head = 0; head < size_t(layer.heads); ++head) {
      std::copy_n(padded[row] + head * size, value_size,
                  y + (row * layer.heads + head) * value_size);
    }
  });
}

void Operators::convolve(const Convolution& layer, const Strided& x, float* y) {
  check(*layer.states);
  recurrer.run(layer, tokens, gather({&x, 1}, layer.channels), {y, size_t(layer.channels)});
}

void Operators::recur(const DeltaRule& layer, std::span<const Strided> inputs, float* y) {
  check(*layer.states);
  const Rows x = gather(inputs, layer.input_width() + layer.gate_width());
  recurrer.run(layer, tokens, x, {x.data + layer.input_width(), x.stride},
               {y, size_t(layer.heads) * layer.value_size});
}

void Operators::normalize(const Norm& norm, std::span<const float> x, float* y) {
  pool->for_rows(x.size() / norm.width(), [&](size_t row, int) {
    norm.apply(&x[row * norm.width()], y + row * norm.width());
  });
}

void Operators::activate(Activation activation, std::span<const float> x, float* y) {
  constexpr int kRun = 4096;
  pool->for_rows(ceil_div(x.size(), kRun), [&](size_t run, int) {
    const size_t end = std::min(x.size(), (run + 1) * kRun);
    size_t i = run * kRun;
    for (; i + kLanes <= end; i += kLanes)
      store(y + i, causeway::activate(load(&x[i]), activation));
    for (; i < end; ++i) y[i] = causeway::activate(splat(x[i]), activation)[0];
  });
}

}  // namespace causeway
