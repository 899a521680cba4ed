// Packing a checkpoint's rows into panels.
#include "matrix.h"

#include <algorithm>
#include <numeric>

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

// rows: [columns, inputs]. What a ragged edge leaves unwritten stays zero.
template <class Layout>
void lay_out(const void* rows, int columns, int inputs, void* panel) {
  auto* from = static_cast<const typename Layout::Element*>(rows);
  auto* to = static_cast<typename Layout::Element*>(panel);
  constexpr int kRun = 64;  // inputs at a time, so that the transposition stays in cache
  for (int first = 0; first < inputs; first += kRun) {
    for (int column = 0; column < columns; ++column) {
      for (int input = first; input < std::min(inputs, first + kRun); ++input) {
        to[Layout::index(input, column)] = from[size_t(column) * inputs + input];
      }
    }
  }
}

template <class Layout>
void quantize(const void* rows, int columns, int inputs, uint8_t* panel) {
  std::vector<float> plain(size_t(round_up(inputs, kGroup)) * kPanel);
  lay_out<Plain<float>>(rows, columns, inputs, plain.data());
  for (size_t at = 0; at < plain.size(); at += kGroup * kPanel, panel += Layout::kGroupBytes) {
    Layout::pack(&plain[at], panel);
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

std::array<uint8_t, 16> commonest_high_bytes(const std::vector<Bf16>& weights) {
  uint32_t counts[kStep][256] = {};  // several, so that equal neighbours do not wait on each other
  for (size_t i = 0; i < weights.size(); i += kStep) {
    UNROLL for (int j = 0; j < kStep; ++j)
      ++counts[j][uint16_t(weights[i + j]) >> 8];
  }
  for (int j = 1; j < kStep; ++j) {
    for (int byte = 0; byte < 256; ++byte) counts[0][byte] += counts[j][byte];
  }
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::array<uint8_t, 16> table;
  std::partial_sort_copy(bytes.begin(), bytes.end(), table.begin(), table.end(),
                         [&](int a, int b) { return counts[0][a] > counts[0][b]; });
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

template <int Bits>
void copy_column(Quantized<Bits> panel, int column, int inputs, float* to) {
  for (int input = 0; input < inputs; ++input) to[input] = panel.weight(input, column);
}

}  // namespace

Matrix::Matrix(int outputs, int inputs, Format format, std::optional<Levels> levels)
    : outputs_(outputs),
      inputs_(inputs),
      format_(format),
      levels_(levels.value_or(kLevels)),
      panel_bytes_(panel_bytes(format, inputs)),
      pages_(panels() * panel_bytes_),
      codes_(format == Format::kCompact ? panels() : 0) {}

size_t Matrix::source_row_bytes() const {
  if (format_ == Format::kSaved4) return ceil_div(inputs_, kGroup) * sizeof(SavedGroup);
  return size_t(inputs_) * (format_ == Format::kF32 || is_quantized() ? 4 : 2);
}

size_t Matrix::exceptions() const {
  size_t total = 0;
  for (const Code& code : codes_) total += code.exceptions.size() - 1;
  return total;
}

void Matrix::fill(Pool& pool, int first, int count, const void* rows) {
  pool.run(ceil_div(count, kPanel), [&](int index, int) {
    int panel = first / kPanel + index;
    int columns = std::min(kPanel, count - index * kPanel);
    size_t skipped = size_t(index) * kPanel * source_row_bytes();
    const void* from = static_cast<const uint8_t*>(rows) + skipped;
    switch (format_) {
      case Format::kF32:
        return lay_out<Plain<float>>(from, columns, inputs_, start(panel));
      case Format::kF16:
        return lay_out<Plain<F16>>(from, columns, inputs_, start(panel));
      case Format::kBf16:
        return lay_out<Paired>(from, columns, inputs_, start(panel));
      case Format::kInt8:
        return quantize<Quantized<8>>(from, columns, inputs_, start(panel));
      case Format::kInt4:
        return quantize<Quantized<4>>(from, columns, inputs_, start(panel));
      case Format::kSaved4:
        return lay_out_saved(static_cast<const SavedGroup*>(from), columns,
                             ceil_div(inputs_, kGroup), start(panel));
      case Format::kCompact: {
        std::vector<Bf16> paired(size_t(steps()) * kStepWeights);
        lay_out<Paired>(from, columns, inputs_, paired.data());
        return compress(panel, paired);
      }
    }
  });
}

void Matrix::compress(int panel, const std::vector<Bf16>& paired) {
  constexpr uint8_t kAbsent = 16;
  constexpr int kUnit = 4 * Indexed::kVectorWeights;
  Code& code = codes_[panel];
  code.table = commonest_high_bytes(paired);
  std::array<uint8_t, 256> index_of;
  index_of.fill(kAbsent);
  for (int index = 0; index < 16; ++index) index_of[code.table[index]] = index;

  code.exceptions.clear();
  uint8_t* to = start(panel);
  for (size_t first = 0; first < paired.size(); first += kUnit, to += 3 * kVectorBytes) {
    uint8_t indices[2 * kVectorBytes];
    UNROLL for (int run = 0; run < kUnit / 8; ++run) {
      int vector = run * 8 / Indexed::kVectorWeights, lane = run * 8 % Indexed::kVectorWeights;
      int byte = vector / 2 * kVectorBytes + lane * 2 + vector % 2 * 8;
      for (size_t at = first + run * 8; at < first + run * 8 + 8; ++at, ++byte) {
        uint16_t weight = uint16_t(paired[at]);
        to[byte] = weight & 0xff;
        indices[byte] = index_of[weight >> 8];
        if (indices[byte] == kAbsent) [[unlikely]] {
          code.exceptions.push_back({int(at / kStepWeights), uint16_t(at % kStepWeights), weight});
        }
      }
    }
    Bytes low = load<Bytes>(indices) & 15, high = load<Bytes>(indices + kVectorBytes) & 15;
    store(to + 2 * kVectorBytes, low | high << 4);
  }
  code.exceptions.push_back(kNoMoreExceptions);
  code.exceptions.shrink_to_fit();
}

void Matrix::copy_row(int output, float* to) const {
  read(output / kPanel, [&](auto panel) { copy_column(panel, output % kPanel, inputs_, to); });
}

}  // namespace causeway
