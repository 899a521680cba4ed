// Attention as two tiled products and a softmax, a span of positions at a time.
//
// Spans start at multiples of kSpan. Each yields a partial result, and those are merged in order.
// So a query's bits are the same whether one thread walks its spans or many share them out.
#include "attention.h"

#include <atomic>
#include <stdexcept>

#include "tile.h"

namespace causeway {
namespace {

constexpr int kSpan = 256;
constexpr int kSpanBlocks = kSpan / kBlock;
constexpr int kBundle = 24;                      // queries that read a span together
constexpr int kQueryStride = kMaxHeadSize + 32;  // so that rows fall in different sets of the cache
constexpr size_t kWaveSpans = 1024;  // partial results held at once, however many threads there are

// Queries of one chunk that share a key head: consecutive in the order (token, head in the group).
struct Bundle {
  const Token* tokens;  // the chunk's
  int first_row;        // the chunk's, in the batch
  int key_head;
  int first, count;
  int begin, end;  // the positions that any of them sees
};

// A softmax-weighted sum, unfinished: [count, stride] floats, each row | values | peak | mass |.
struct Partial {
  Rows rows;
  int width;

  static size_t stride(int width) { return width + kLanes; }
  float& peak(int query) const { return rows[query][width]; }
  float& mass(int query) const { return rows[query][width + 1]; }

  void merge(const Partial& next, int count) const {
    for (int query = 0; query < count; ++query) {
      if (next.mass(query) == 0) continue;
      if (mass(query) == 0) {
        std::copy_n(next.rows[query], width + 2, rows[query]);
        continue;
      }
      float top = std::max(peak(query), next.peak(query));
      Floats factors = exp((iota() == 0 ? splat(peak(query)) : splat(next.peak(query))) - top);
      float ours = factors[0], theirs = factors[1];
      for (int d = 0; d < width; ++d) {
        rows[query][d] = rows[query][d] * ours + next.rows[query][d] * theirs;
      }
      mass(query) = mass(query) * ours + next.mass(query) * theirs;
      peak(query) = top;
    }
  }
};

// One bundle's work.
template <class Layout>
class BundleReader {
  // Inputs are rounded to bf16 only to meet a bf16 panel in the dot instruction.
  using Input = std::conditional_t<std::is_same_v<Layout, Paired>, Bf16, float>;

 public:
  BundleReader(const AttentionLayer& layer, const Bundle& bundle)
      : layer_(layer), cache_(*layer.cache), bundle_(bundle), group_(layer.heads / cache_.heads) {}

  void gather_queries(Rows qkv) {
    for (int query = 0; query < bundle_.count; ++query) {
      const float* from = head(qkv, query);
      for (int d = 0; d < cache_.head_size; d += kLanes) {
        Floats scaled = load(from + d) * layer_.scale;
        narrow(queries_[query] + d, iota() + d < cache_.head_size ? scaled : Floats{});
      }
    }
  }

  void read_span(int span, const Partial& into) {
    origin_ = span * kSpan;
    first_block_ = std::max(bundle_.begin, origin_) / kBlock;
    end_block_ = ceil_div(std::min(bundle_.end, origin_ + kSpan), kBlock);
    score();
    for (int query = 0; query < bundle_.count; ++query) softmax(query, into);
    sum_values(into);
  }

  void write(const Partial& total, Rows out) const {
    for (int query = 0; query < bundle_.count; ++query) {
      float* to = head(out, query);
      float mass = total.mass(query);
      if (!layer_.sinks.empty()) mass += std::exp(layer_.sinks[head_of(query)] - total.peak(query));
      const float share = 1 / mass;
      for (int d = 0; d < cache_.head_size; ++d) to[d] = total.rows[query][d] * share;
    }
  }

 private:
  int head_of(int query) const {
    return bundle_.key_head * group_ + (bundle_.first + query) % group_;
  }

  float* head(Rows rows, int query) const {
    return rows[bundle_.first_row + (bundle_.first + query) / group_] +
           head_of(query) * cache_.head_size;
  }

  // Prefetching asks for blocks past the last, so the index is clamped.
  int block_id(int block) const {
    return bundle_.tokens->chunk->blocks[std::min(block, (bundle_.end - 1) / kBlock)];
  }

  auto* keys(int block) const { return cache_.keys<Layout>(block_id(block), bundle_.key_head); }

  auto* values(int block) const { return cache_.values<Layout>(block_id(block), bundle_.key_head); }

  // Pages are fetched in the order that they lie in, half a span ahead: a half page for each half
  // page that is used. That has a span's values in by the time that its keys are done with.
  auto* fetch(int half_page) const {
    int block = origin_ / kBlock + kSpanBlocks / 2 + half_page / 2;
    return half_page % 2 ? values(block) : keys(block);
  }

  // scores = queries · keys
  void score() {
    for (int block = first_block_; block < end_block_; ++block) {
      for_tiles(bundle_.count, [&]<int Height>(int query) {
        Layout panel{keys(block)};
        Prefetch prefetch(fetch(block % kSpanBlocks));
        Tile<Height> tile;
        tile.clear();
        tile.template accumulate<kQueryStride>(queries_[query], panel,
                                               ceil_div(cache_.head_size, kStep), prefetch);
        tile.save({scores_[query] + block * kBlock - origin_, kSpan});
      });
    }
  }

  // weights = exp(scores - their peak), and exactly zero where the query may not look.
  void softmax(int query, const Partial& into) {
    const Token& token = bundle_.tokens[(bundle_.first + query) / group_];
    const int first = layer_.first_visible(token.position) - origin_;
    const int last = layer_.last_visible(token) - origin_;
    const int begin = first_block_ * kBlock - origin_, end = end_block_ * kBlock - origin_;
    float* scores = scores_[query];
    if (layer_.cap > 0) {
      for (int i = begin; i < end; i += kLanes) {
        store(scores + i, soft_cap(load(scores + i), layer_.cap));
      }
    }
    for (int i = begin; i < std::min(first, end); ++i) scores[i] = -kInfinity;
    for (int i = std::max(last + 1, begin); i < end; ++i) scores[i] = -kInfinity;

    Floats peaks = splat(-FLT_MAX), masses{};
    for (int i = begin; i < end; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = largest(peaks);
    for (int i = begin; i < end; i += kLanes) {
      Floats weights = exp<sizeof(typename Layout::Element) == 2>(load(scores + i) - peak);
      masses += weights;
      narrow(weights_[query] + i, weights);
    }
    into.peak(query) = peak;
    into.mass(query) = sum(masses);
  }

  // result = weights · values
  void sum_values(const Partial& into) {
    for (int d = 0; d < into.width; d += kPanel) {
      for_tiles(bundle_.count, [&]<int Height>(int query) {
        Tile<Height> tile;
        tile.clear();
        for (int block = first_block_; block < end_block_; ++block) {
          Layout panel{values(block) + d * kBlock};
          const int panels = into.width / kPanel,
                    turn = d / kPanel * kSpanBlocks + block % kSpanBlocks;
          Prefetch prefetch(fetch(kSpanBlocks + turn / panels) + turn % panels * kPanel * kBlock);
          tile.template accumulate<kSpan>(weights_[query] + block * kBlock - origin_, panel,
                                          kBlock / kStep, prefetch);
        }
        tile.save({into.rows[query] + d, into.rows.stride});
      });
    }
  }

  const AttentionLayer& layer_;
  const Cache& cache_;
  const Bundle& bundle_;
  const int group_;
  int origin_, first_block_, end_block_;  // of the span being read
  alignas(kCacheLine) Input queries_[kBundle][kQueryStride];
  alignas(kCacheLine) float scores_[kBundle][kSpan];
  alignas(kCacheLine) Input weights_[kBundle][kSpan];
};

// Head by head, so that a thread's consecutive bundles find their keys in its cache.
std::vector<Bundle> make_bundles(const AttentionLayer& layer, int key_heads,
                                 std::span<const Token> tokens) {
  const int group = layer.heads / key_heads;
  std::vector<Bundle> bundles;
  for_chunks(tokens, [&](int row, int rows) {
    const int start = tokens[row].position, queries = rows * group;
    for (int head = 0; head < key_heads; ++head) {
      for (int first = 0; first < queries; first += kBundle) {
        int count = std::min(kBundle, queries - first);
        bundles.push_back({&tokens[row], row, head, first, count,
                           layer.first_visible(start + first / group),
                           layer.last_visible(tokens[row + (first + count - 1) / group]) + 1});
      }
    }
  });
  return bundles;
}

}  // namespace

void Attender::run(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv, Rows out) {
  write_cache(layer, tokens, qkv);
  layer.cache->with_layout([&]<class Layout>() { attend<Layout>(layer, tokens, qkv, out); });
}

void Attender::write_cache(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv) {
  const int size = layer.cache->head_size;
  std::atomic<bool> finite = true;
  pool_.for_rows(tokens.size(), [&](int row, int) {
    auto prepare = [&](float* x, int heads, const std::optional<Norm>& norm) {
      if (norm) norm->apply(x, x, heads * size);
      for (int i = 0; layer.rope && i < heads * size; i += size) layer.rope->rotate(row, x + i);
    };
    prepare(qkv[row], layer.heads, layer.query_norm);
    if (!layer.stores) return;
    float *keys = qkv[row] + layer.heads * size, *values = keys + layer.cache->heads * size;
    prepare(keys, layer.cache->heads, layer.key_norm);
    if (layer.value_norm) layer.value_norm->apply(values, values, values - keys);
    const Token& token = tokens[row];
    for (int head = 0; head < layer.cache->heads; ++head) {
      if (!layer.cache->put(token.chunk->blocks[token.position / kBlock], head,
                            token.position % kBlock, keys + head * size, values + head * size))
        finite = false;
    }
  });
  // The cache holds no NaN, so later tokens would not show that this one was broken.
  if (!finite) throw std::domain_error("the model computed a key or value that is not finite");
}

template <class Layout>
void Attender::attend(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv,
                      Rows out) {
  const std::vector<Bundle> bundles = make_bundles(layer, layer.cache->heads, tokens);
  const int width = round_up(layer.cache->head_size, kPanel);
  const size_t stride = Partial::stride(width);
  float* space = nullptr;
  auto partial = [&](size_t index) {
    return Partial{{space + index * kBundle * stride, stride}, width};
  };
  auto first_span = [](const Bundle& bundle) { return bundle.begin / kSpan; };
  auto end_span = [](const Bundle& bundle) { return ceil_div(bundle.end, kSpan); };

  if (std::ssize(bundles) >= 8 * pool_.threads()) {  // enough for every thread: a bundle is a task
    space = partials_.reserve<float>(2 * pool_.threads() * kBundle * stride);
    pool_.run(bundles.size(), [&](int index, int thread) {
      const Bundle& bundle = bundles[index];
      BundleReader<Layout> reader(layer, bundle);
      reader.gather_queries(qkv);
      const Partial total = partial(2 * thread), next = partial(2 * thread + 1);
      reader.read_span(first_span(bundle), total);
      for (int span = first_span(bundle) + 1; span < end_span(bundle); ++span) {
        reader.read_span(span, next);
        total.merge(next, bundle.count);
      }
      reader.write(total, out);
    });
    return;
  }

  // Few queries, perhaps over a long context: a span is a task. Bundles go in waves.
  for (auto next = bundles.begin(); next != bundles.end();) {
    std::vector<std::pair<const Bundle*, int>> tasks;
    std::vector<size_t> first_tasks;  // of each bundle in the wave
    for (; next != bundles.end() && tasks.size() < kWaveSpans; ++next) {
      first_tasks.push_back(tasks.size());
      for (int span = first_span(*next); span < end_span(*next); ++span) {
        tasks.emplace_back(&*next, span);
      }
    }
    space = partials_.reserve<float>(tasks.size() * kBundle * stride);
    pool_.run(tasks.size(), [&](int index, int) {
      BundleReader<Layout> reader(layer, *tasks[index].first);
      reader.gather_queries(qkv);
      reader.read_span(tasks[index].second, partial(index));
    });
    pool_.for_rows(first_tasks.size(), [&](int row, int) {
      size_t index = first_tasks[row];
      const Bundle& bundle = *tasks[index].first;
      const Partial total = partial(index);
      for (int span = first_span(bundle) + 1; span < end_span(bundle); ++span) {
        total.merge(partial(++index), bundle.count);
      }
      BundleReader<Layout>(layer, bundle).write(total, out);
    });
  }
}

}  // namespace causeway
