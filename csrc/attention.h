// Causal attention over the paged cache, with grouped queries.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "batch.h"
#include "cache.h"
#include "norm.h"
#include "rope.h"

namespace causeway {

struct AttentionLayer {
  std::shared_ptr<Cache> cache;
  int heads;  // of queries; the cache knows how many keys and values have
  float scale;
  int window;                // how many positions a token sees, itself included; 0 for all
  bool chunked;              // the window does not slide: the text is cut into windows
  float cap;                 // soft cap on scores; 0 for none
  std::vector<float> sinks;  // for each head, a score that has no value; empty for none
  bool stores;               // otherwise it has only queries, and reads what another layer stored
  std::shared_ptr<Rope> rope;
  std::optional<Norm> query_norm, key_norm, value_norm;  // as wide as one head, or as all of them

  int input_width() const { return (heads + 2 * stores * cache->heads) * cache->head_size; }

  int last_visible(const Token& token) const {
    return token.position + token.image.ahead[window > 0];
  }

  int first_visible(int position) const {
    if (window == 0) return 0;
    return chunked ? position / window * window : std::max(0, position - window + 1);
  }
};

class Attender {
 public:
  explicit Attender(Pool& pool) : pool_(pool) {}

  // qkv: [tokens, queries then keys then values], changed in place. out: [tokens, heads *
  // head_size]. Every key is stored before any is read, so a chunk may use blocks that another is
  // filling.
  void run(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv, Rows out);

 private:
  void write_cache(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv);

  template <class Layout>
  void attend(const AttentionLayer& layer, std::span<const Token> tokens, Rows qkv, Rows out);

  Pool& pool_;
  Scratch partials_;
};

}  // namespace causeway
