// The ragged batch of one forward step.
#pragma once

#include <array>
#include <span>
#include <vector>

namespace causeway {

// What a chunk does with its sequence's recurrent state. Positions count from the text's start.
struct StateUse {
  int slot;
  int from;      // the state has taken in the tokens before this; those up to `start` are logged
  int commit;    // it takes in those before this; the later ones are only logged
  int snapshot;  // the cell that gets a copy of the state, as it is before `snapshot_at`
  int snapshot_at = -1;
};

// Consecutive tokens of one sequence.
struct Chunk {
  std::vector<int> tokens;
  int start;                // the position of the first
  std::vector<int> blocks;  // where the sequence's keys and values live, from position 0
  int outputs;              // how many of the last tokens need logits
  int adapter;              // 0 for the base model
  bool long_rope;           // it uses LongRoPE's long frequencies
  int rope_shift;           // what its images add to the RoPE position of the text after them
  StateUse state;

  int end() const { return start + tokens.size(); }
};

// What images change about a token. Python has it as a row of six numbers.
struct ImageRow {
  int embedding;             // the index of the one that it is given, or -1 for text
  std::array<int, 3> rope;   // the parts of its RoPE position
  std::array<int, 2> ahead;  // how many later tokens it sees: in a full layer, in a sliding one
};

// One token: one row of every activation.
struct Token {
  const Chunk* chunk;
  int id;
  int position;
  ImageRow image;

  bool is_output() const { return position >= chunk->end() - chunk->outputs; }
};

// Calls visit(first_row, rows) for the tokens of each chunk.
template <class Visit>
void for_chunks(std::span<const Token> tokens, Visit visit) {
  for (size_t row = 0; row < tokens.size();) {
    const int count = tokens[row].chunk->end() - tokens[row].position;
    visit(int(row), count);
    row += count;
  }
}

}  // namespace causeway
