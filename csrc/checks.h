// Everything that the kernels take for granted is checked once, as a model or a batch comes in.
#pragma once

#include <stdexcept>

#include "attention.h"

namespace causeway {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void check(const Chunk& chunk);
void check(const AttentionLayer& layer);

}  // namespace causeway
