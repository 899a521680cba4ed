// A weight matrix, repacked into panels as it is loaded.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "memory.h"
#include "panel.h"
#include "pool.h"
#include "quantized.h"

namespace causeway {

enum class Format { kF32, kF16, kBf16, kCompact, kInt8, kInt4, kSaved4 };

class Matrix {
 public:
  // Only kSaved4 takes `levels`. Its rows are `SavedGroup`s, whose scales multiply those.
  Matrix(int outputs, int inputs, Format format, std::optional<Levels> levels);

  // Packs `count` rows of a checkpoint's [outputs, inputs] tensor. `first` starts a panel.
  void fill(Pool& pool, int first, int count, const void* rows);

  // Writes the weights of one output to `to`, so that a matrix serves as an embedding table too.
  void copy_row(int output, float* to) const;

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int panels() const { return ceil_div(outputs_, kPanel); }
  int steps() const { return ceil_div(inputs_, kStep); }
  Format format() const { return format_; }
  bool is_quantized() const { return format_ >= Format::kInt8; }
  bool is_paired() const { return format_ == Format::kBf16 || format_ == Format::kCompact; }
  size_t source_row_bytes() const;
  size_t exceptions() const;  // of a Compact matrix

  // Calls visit(reader) with the reader of a panel.
  template <class Visit>
  void read(int panel, Visit&& visit) const {
    const uint8_t* data = start(panel);
    switch (format_) {
      case Format::kF32:
        return visit(Plain<float>{reinterpret_cast<const float*>(data)});
      case Format::kF16:
        return visit(Plain<F16>{reinterpret_cast<const F16*>(data)});
      case Format::kBf16:
        return visit(Paired{reinterpret_cast<const Bf16*>(data)});
      case Format::kCompact:
        return visit(Compact{{load_table(codes_[panel].table.data()), data},
                             codes_[panel].exceptions.data()});
      case Format::kInt8:
        return visit(Quantized<8>{data});
      case Format::kInt4:
      case Format::kSaved4:
        return visit(Quantized<4>{data, load_table(levels_.data()) + uint8_t(kByteBias)});
    }
  }

 private:
  // What a Compact panel needs beside its stream.
  struct Code {
    std::array<uint8_t, 16> table{};
    std::vector<Exception> exceptions{kNoMoreExceptions};
  };

  uint8_t* start(int panel) const { return pages_.data() + panel * panel_bytes_; }
  void compress(int panel, const std::vector<Bf16>& paired);

  int outputs_, inputs_;
  Format format_;
  Levels levels_;
  size_t panel_bytes_;
  Pages pages_;
  std::vector<Code> codes_;
};

}  // namespace causeway
