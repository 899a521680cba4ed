// The ragged batch of one forward step.
#pragma once

#include <vector>

namespace causeway {

// Consecutive tokens of one sequence.
struct Chunk {
  std::vector<int> tokens;
  int start;                // the position of the first
  std::vector<int> blocks;  // where the sequence's keys and values live, from position 0
  int outputs;              // how many of the last tokens need logits
  int adapter;              // 0 for the base model
  bool long_rope;           // it uses LongRoPE's long frequencies
};

// One token: one row of every activation.
struct Token {
  const Chunk* chunk;
  int id;
  int position;

  bool is_output() const {
    return position >= chunk->start + int(chunk->tokens.size()) - chunk->outputs;
  }
};

}  // namespace causeway
