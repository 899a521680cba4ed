// Choosing the scales and codes of lossy weights. Each lane works on a column of its own.
#include "quantized.h"

#include "functions.h"

namespace causeway {
namespace {

struct Rounded {
  Floats level;
  Words code;
};

// Twice the least value that rounds to each level. Like the levels' table below it starts at 0,
// which is what the upper bytes of a lane look up.
constexpr auto kThresholds = [] {
  std::array<uint8_t, 16> found{};
  for (int code = 1; code < 16; ++code) found[code] = kLevels[code - 1] + kLevels[code] + 64;
  return found;
}();

template <int Bits>
INLINE Rounded nearest(Floats x) {
  if constexpr (Bits == 8) {
    Floats whole = round(max(min(x, splat(127.0f)), splat(-127.0f)));
    return {whole, (Words)(__builtin_convertvector(whole, Ints) + kByteBias) & 0xff};
  }
  const Floats doubled = max(min(fma(x, splat(2.0f), splat(65.0f)), splat(255.0f)), Floats{});
  const Ints above = __builtin_convertvector(doubled, Ints);
  Ints code{};  // by bisection
  UNROLL for (int bit = 8; bit > 0; bit /= 2) {
    code |= (above > (Ints)look_up(load_table(kThresholds.data()), (Bytes)(code | bit))) & bit;
  }
  const Ints level = (Ints)look_up(load_table(kLevels.data()) + 32, (Bytes)code) - 32;
  return {__builtin_convertvector(level, Floats), (Words)code};
}

}  // namespace

// The largest weight is put near the lowest level, at several distances. For each, the scale that
// fits its codes best is a least-squares one, and the try that leaves the least error wins.
template <int Bits>
void quantize_group(const float* weights, int tries, uint8_t* to) {
  constexpr float kMiddle = Bits == 8 ? -125.8f : -32.0f, kRange = Bits == 8 ? 2.8f : 9.7f;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    auto weight = [&](int input)
                      INLINED { return load(weights + input * kPanel + vector * kLanes); };
    Floats peak{}, faults{};
    for (int i = 0; i < kGroup; ++i) {
      peak = weight(i) * weight(i) > peak * peak ? weight(i) : peak;
      faults += weight(i) * 0.0f;
    }
    Floats least = splat(kInfinity), best_stretch{}, best_scale{};
    for (int attempt = 0; attempt < tries; ++attempt) {
      const float place = kMiddle + kRange * ((attempt + 0.5f) / tries - 0.5f);
      Floats stretch = peak == 0 ? Floats{} : place / peak;
      Floats levels[kGroup], fit{}, norm{}, error{};
      for (int i = 0; i < kGroup; ++i) {
        levels[i] = nearest<Bits>(weight(i) * stretch).level;
        fit = fma(levels[i], weight(i), fit);
        norm = fma(levels[i], levels[i], norm);
      }
      F16 stored[kLanes];
      narrow(stored, norm > 0 ? max(min(fit / norm, splat(65504.0f)), splat(-65504.0f)) : Floats{});
      Floats scale = widen(stored);
      for (int i = 0; i < kGroup; ++i) {
        Floats miss = fma(levels[i], -scale, weight(i));
        error = fma(miss, miss, error);
      }
      best_stretch = error < least ? stretch : best_stretch;
      best_scale = error < least ? scale : best_scale;
      least = min(error, least);
    }
    // A weight that is not finite leaves its scale so, for the sampler to report.
    Halves bits;
    narrow(reinterpret_cast<F16*>(&bits), best_scale);
    bits = load<Halves>(&bits) | __builtin_convertvector((Words)(faults != 0) & 0x7e00, Halves);
    store(to + vector * sizeof bits, bits);

    constexpr int kShare = 8 / Bits;
    for (int first = 0; first < kGroupSteps; first += kShare) {
      Words packed{};
      for (int i = 0; i < kShare * kStep; ++i) {
        Words code = nearest<Bits>(weight(first * kStep + i) * best_stretch).code;
        packed |= code << (i % kStep * 8 + i / kStep * 4);
      }
      store(to + Quantized<Bits>::kScaleBytes +
                (first / kShare * kPanelVectors + vector) * kVectorBytes,
            packed);
    }
  }
}

template void quantize_group<8>(const float*, int, uint8_t*);
template void quantize_group<4>(const float*, int, uint8_t*);

}  // namespace causeway
