// Packing a checkpoint's rows into panels.
#include "matrix.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace causeway {
namespace {

size_t panel_bytes(Format format, int inputs) {
  const size_t steps = ceil_div(inputs, kStep), groups = ceil_div(inputs, kGroup);
  switch (format) {
    case Format::kF32:
      return steps * Plain<float>::kStepBytes;
    case Format::kCompact:
      return steps * Compact::kStepBytes;
    case Format::kInt8:
      return groups * Quantized<8>::kGroupBytes;
    case Format::kInt4:
    case Format::kSaved4:
      return groups * Quantized<4>::kGroupBytes;
    default:
      return steps * Paired::kStepBytes;
  }
}

// Working space of the thread's own, zeroed.
template <class T>
std::span<T> zeros(size_t count) {
  thread_local std::vector<T> space;
  space.assign(count, T{});
  return space;
}

// Turns [columns, stride] into [count, kPanel]. What a ragged edge leaves unwritten stays as it is.
template <class T>
void transpose(const void* rows, size_t stride, int columns, int count, void* panel) {
  constexpr int kRun = 16;  // at a time, so that both sides stay in cache
  auto copy = [&](int first, int run) INLINED {
    for (int column = 0; column < columns; ++column) {
      auto* from = static_cast<const uint8_t*>(rows) + column * stride + first * sizeof(T);
      T* to = static_cast<T*>(panel) + size_t(first) * kPanel + column;
      UNROLL for (int i = 0; i < run; ++i)
        store(to + i * kPanel, load<T>(from + i * sizeof(T)));
    }
  };
  for (int first = 0; first + kRun <= count; first += kRun) copy(first, kRun);
  copy(count / kRun * kRun, count % kRun);
}

// rows: [columns, inputs]
template <class Layout>
void lay_out(const void* rows, int columns, int inputs, void* panel) {
  using Element = Layout::Element;
  if constexpr (std::is_same_v<Layout, Paired>) {
    transpose<uint32_t>(rows, inputs * sizeof(Bf16), columns, inputs / 2, panel);
    for (int column = 0; inputs % 2 && column < columns; ++column) {
      static_cast<Bf16*>(panel)[Paired::index(inputs - 1, column)] =
          static_cast<const Bf16*>(rows)[size_t(column + 1) * inputs - 1];
    }
  } else {
    transpose<Element>(rows, inputs * sizeof(Element), columns, inputs, panel);
  }
}

template <int Bits, class Layout>
void quantize(const void* rows, int columns, int inputs, int tries, uint8_t* panel) {
  const auto laid = zeros<typename Layout::Element>(size_t(round_up(inputs, kGroup)) * kPanel);
  lay_out<Layout>(rows, columns, inputs, laid.data());
  Layout reader{laid.data()};
  for (int first = 0; first < inputs; first += kGroup, panel += Quantized<Bits>::kGroupBytes) {
    alignas(kVectorBytes) float group[kGroup * kPanel];
    unpack(reader, kGroupSteps, group);
    quantize_group<Bits>(group, tries, panel);
  }
}

void read_exactly(const FileRow& place, uint8_t* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(place.descriptor, to + done, bytes - done, place.offset + done);
    if (count <= 0) throw std::runtime_error("a file of weights could not be read");
    done += count;
  }
}

void lay_out_saved(const SavedGroup* rows, int columns, int groups, uint8_t* panel) {
  for (int group = 0; group < groups; ++group, panel += Quantized<4>::kGroupBytes) {
    float scales[kPanel] = {};
    for (int column = 0; column < columns; ++column) {
      const SavedGroup& saved = rows[column * groups + group];
      scales[column] = saved.scale;
      for (int pair = 0; pair < kGroupSteps / 2; ++pair) {
        // Eight codes in a row become four bytes, each with a code of two consecutive steps.
        const uint32_t codes = load<uint32_t>(saved.codes + pair * kStep);
        auto spread = [](uint32_t four) {
          four = (four | four << 8) & 0x00ff00ff;
          return (four | four << 4) & 0x0f0f0f0f;
        };
        store(panel + Quantized<4>::kScaleBytes + (pair * kPanel + column) * kStep,
              spread(codes & 0xffff) | spread(codes >> 16) << 4);
      }
    }
    for (int i = 0; i < kPanel; i += kLanes) {
      const Floats scale = max(splat(-65504.0f), min(splat(65504.0f), load(scales + i)));
      narrow(reinterpret_cast<F16*>(panel) + i, scale);
    }
  }
}

// A sample is enough, as a value that it misses only makes an exception or two.
std::array<uint8_t, 16> commonest_high_bytes(std::span<const Bf16> weights) {
  uint32_t counts[256] = {};
  const size_t stride = weights.size() > 16384 ? 7 : 1;
  for (size_t i = 0; i < weights.size(); i += stride) ++counts[uint16_t(weights[i]) >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::array<uint8_t, 16> table;
  std::partial_sort_copy(bytes.begin(), bytes.end(), table.begin(), table.end(),
                         [&](int a, int b) { return counts[a] > counts[b]; });
  return table;
}

template <class Reader>
void copy_column(Reader panel, int column, int inputs, float* to) {
  alignas(kVectorBytes) float weights[kStepWeights];
  for (int first = 0; first < inputs; first += kStep) {
    unpack(panel, 1, weights);
    for (int input = 0; input < std::min(kStep, inputs - first); ++input) {
      to[first + input] = weights[Plain<float>::index(input, column)];
    }
  }
}

template <int Bits, bool Small>
void copy_column(Quantized<Bits, Small> panel, int column, int inputs, float* to) {
  for (int input = 0; input < inputs; ++input) to[input] = panel.weight(input, column);
}

}  // namespace

Matrix::Matrix(int outputs, int inputs, Format format, Format source, Rounding rounding)
    : outputs_(outputs),
      inputs_(inputs),
      format_(format),
      source_(source),
      rounding_(rounding),
      is_small_(is_small(rounding.levels)),
      precise_panel_(format == Format::kInt4 ? std::max(0, rounding.precise_from) / kPanel
                                             : INT_MAX),
      panel_bytes_(panel_bytes(format, inputs)),
      precise_bytes_(panel_bytes(Format::kInt8, inputs)),
      pages_(offset_of(panels())),
      codes_(format == Format::kCompact ? panels() : 0) {
  const bool is_rounded = format == Format::kInt8 || format == Format::kInt4;
  if (is_rounded ? source > Format::kBf16 : source != (is_paired() ? Format::kBf16 : format)) {
    throw std::invalid_argument("a matrix cannot be made from that format");
  }
}

size_t Matrix::source_row_bytes() const {
  if (source_ == Format::kSaved4) return ceil_div(inputs_, kGroup) * sizeof(SavedGroup);
  return size_t(inputs_) * (source_ == Format::kF32 ? 4 : 2);
}

size_t Matrix::exceptions() const {
  size_t total = 0;
  for (const Code& code : codes_) total += code.exceptions.size() - 1;
  return total;
}

void Matrix::fill(Pool& pool, int first, int count, const void* rows) {
  pool.run(ceil_div(count, kPanel), [&](int index, int) {
    fill_panel(first / kPanel + index, std::min(kPanel, count - index * kPanel),
               static_cast<const uint8_t*>(rows) + index * kPanel * source_row_bytes());
  });
}

void Matrix::fill(Pool& pool, int first, std::span<const FileRow> rows) {
  const int64_t bytes = source_row_bytes();
  pool.run(ceil_div(rows.size(), kPanel), [&](int index, int) {
    const FileRow* own = &rows[index * kPanel];
    const int columns = std::min<int>(kPanel, rows.size() - index * kPanel);
    thread_local std::vector<uint8_t> read;
    read.resize(columns * bytes);
    for (int row = 0, end = 1; row < columns; row = end++) {
      while (end < columns && own[end].descriptor == own[row].descriptor &&
             own[end].offset == own[end - 1].offset + bytes)
        ++end;
      if (own[row].descriptor < 0) {
        std::fill_n(&read[row * bytes], (end - row) * bytes, 0);
      } else {
        read_exactly(own[row], &read[row * bytes], (end - row) * bytes);
      }
    }
    fill_panel(first / kPanel + index, columns, read.data());
  });
}

void Matrix::fill_panel(int panel, int columns, const void* rows) {
  uint8_t* to = start(panel);
  auto round = [&]<int Bits>() {
    const auto from = source_ == Format::kF32   ? quantize<Bits, Plain<float>>
                      : source_ == Format::kF16 ? quantize<Bits, Plain<F16>>
                                                : quantize<Bits, Paired>;
    from(rows, columns, inputs_, rounding_.tries, to);
  };
  switch (format_of(panel)) {
    case Format::kF32:
      return lay_out<Plain<float>>(rows, columns, inputs_, to);
    case Format::kF16:
      return lay_out<Plain<F16>>(rows, columns, inputs_, to);
    case Format::kBf16:
      return lay_out<Paired>(rows, columns, inputs_, to);
    case Format::kInt8:
      return round.template operator()<8>();
    case Format::kInt4:
      return round.template operator()<4>();
    case Format::kSaved4:
      return lay_out_saved(static_cast<const SavedGroup*>(rows), columns, ceil_div(inputs_, kGroup),
                           to);
    case Format::kCompact:
      const auto paired = zeros<Bf16>(size_t(steps()) * kStepWeights);
      lay_out<Paired>(rows, columns, inputs_, paired.data());
      return compress(panel, paired);
  }
}

void Matrix::compress(int panel, std::span<const Bf16> paired) {
  constexpr int kUnit = 4 * Indexed::kVectorWeights;
  Code& code = codes_[panel];
  code.table = commonest_high_bytes(paired);
  const Bytes table = load_table(code.table.data());
  Bytes entries[16];
  for (int index = 0; index < 16; ++index) entries[index] = code.table[index] - Bytes{};

  code.exceptions.clear();
  uint8_t* to = start(panel);
  for (size_t first = 0; first < paired.size(); first += kUnit, to += 3 * kVectorBytes) {
    Bytes indices[2]{}, misses{};
    UNROLL for (int half = 0; half < 2; ++half) {
      const Bf16* from = &paired[first + half * kUnit / 2];
      const Shorts a = load<Shorts>(from), b = load<Shorts>(from + kUnit / 4);
      store(to + half * kVectorBytes, unzip(a & 0xff, b & 0xff));
      const Bytes high = unzip(a >> 8, b >> 8);
      UNROLL for (uint8_t index = 1; index < 16; ++index)
        indices[half] |= (Bytes)(high == entries[index]) & index;
      misses |= look_up(table, indices[half]) ^ high;
    }
    store(to + 2 * kVectorBytes, (Words)indices[0] | (Words)indices[1] << 4);
    const auto words = std::bit_cast<std::array<uint64_t, kVectorBytes / 8>>(misses);
    if (std::reduce(words.begin(), words.end(), uint64_t(0), std::bit_or()) == 0) continue;
    for (size_t at = first; at < first + kUnit; ++at) {
      const uint16_t weight = uint16_t(paired[at]);
      if (!std::memchr(code.table.data(), weight >> 8, 16)) {
        code.exceptions.push_back({int(at / kStepWeights), uint16_t(at % kStepWeights), weight});
      }
    }
  }
  code.exceptions.push_back(kNoMoreExceptions);
  code.exceptions.shrink_to_fit();
}

void Matrix::copy_row(int output, float* to) const {
  read(output / kPanel, [&](auto panel) { copy_column(panel, output % kPanel, inputs_, to); });
}

}  // namespace causeway
