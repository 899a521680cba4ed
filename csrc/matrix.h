// A weight matrix, repacked into panels as it is loaded.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "memory.h"
#include "panel.h"
#include "pool.h"
#include "quantized.h"

namespace causeway {

enum class Format { kF32, kF16, kBf16, kCompact, kInt8, kInt4, kSaved4 };

// How a matrix is quantised.
struct Rounding {
  Levels levels = kLevels;     // only kSaved4 has others. Its rows are `SavedGroup`s.
  int tries = 7;               // of a group's scale
  int precise_from = INT_MAX;  // the outputs from this one on keep 8 bits
};

// Where one row lies on disk. With no file, it is zeros.
struct FileRow {
  int64_t descriptor, offset;
};

class Matrix {
 public:
  // `source` is the format of the rows that it is filled from: kF32, kF16, kBf16 or kSaved4. Only
  // a matrix that is quantised converts them.
  Matrix(int outputs, int inputs, Format format, Format source, Rounding rounding);

  // Packs `count` rows of a checkpoint's [outputs, inputs] tensor. `first` starts a panel.
  void fill(Pool& pool, int first, int count, const void* rows);

  // The same, where each thread reads a panel's rows while they fit its cache.
  void fill(Pool& pool, int first, std::span<const FileRow> rows);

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
    switch (format_of(panel)) {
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
        const Bytes table = load_table(rounding_.levels.data());
        if (is_small_) return visit(Quantized<4, true>{data, table + uint8_t(kSmallBias)});
        return visit(Quantized<4>{data, table + uint8_t(kByteBias)});
    }
  }

 private:
  // What a Compact panel needs beside its stream.
  struct Code {
    std::array<uint8_t, 16> table{};
    std::vector<Exception> exceptions{kNoMoreExceptions};
  };

  Format format_of(int panel) const { return panel < precise_panel_ ? format_ : Format::kInt8; }
  size_t offset_of(int panel) const {
    const size_t usual = std::min(panel, precise_panel_);
    return usual * panel_bytes_ + (panel - usual) * precise_bytes_;
  }
  uint8_t* start(int panel) const { return pages_.data() + offset_of(panel); }
  void fill_panel(int panel, int columns, const void* rows);
  void compress(int panel, std::span<const Bf16> paired);

  int outputs_, inputs_;
  Format format_, source_;
  Rounding rounding_;
  bool is_small_;
  int precise_panel_;
  size_t panel_bytes_, precise_bytes_;
  Pages pages_;
  std::vector<Code> codes_;
};

}  // namespace causeway
