// Choosing the scales and codes of lossy weights. Each lane works on a column of its own.
#include "quantized.h"

#include "functions.h"

namespace causeway {
namespace {

struct Rounded {
  Floats level;
  Words code;
};

template <int Bits>
INLINE Rounded nearest(Floats x) {
  Floats whole = round(max(min(x, splat(127.0f)), splat(-127.0f)));
  Ints value = __builtin_convertvector(whole, Ints);
  if constexpr (Bits == 8) return {whole, (Words)(value + kByteBias) & 0xff};

  auto level = [](Words code) INLINED {
    return (Ints)((Words)look_up(load_table(kLevels.data()), (Bytes)code) << 24) >> 24;
  };
  Words code{};  // by bisection: the last level that is nearer than the one before it
  UNROLL for (uint32_t bit = 8; bit > 0; bit /= 2) {
    code = 2 * value > level(code + bit) + level(code + bit - 1) ? code + bit : code;
  }
  return {__builtin_convertvector(level(code), Floats), code};
}

}  // namespace

// The largest weight is put near -127, at several distances. For each, the scale that fits its
// codes best is a least-squares one, and the try that leaves the least error wins.
template <int Bits>
void Quantized<Bits>::pack(const float* weights, uint8_t* to) {
  constexpr int kTries = 7;
  constexpr float kFirst = Bits == 8 ? -127.0f : -143.0f, kSpacing = Bits == 8 ? 0.4f : 5.5f;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    auto weight = [&](int input)
                      INLINED { return load(weights + input * kPanel + vector * kLanes); };
    Floats peak{}, faults{};
    for (int i = 0; i < kGroup; ++i) {
      peak = weight(i) * weight(i) > peak * peak ? weight(i) : peak;
      faults += weight(i) * 0.0f;
    }
    Floats least = splat(kInfinity), best_stretch{}, best_scale{};
    for (int attempt = 0; attempt < kTries; ++attempt) {
      Floats stretch = peak == 0 ? Floats{} : (kFirst + attempt * kSpacing) / peak;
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
      store(to + kScaleBytes + (first / kShare * kPanelVectors + vector) * kVectorBytes, packed);
    }
  }
}

template struct Quantized<8>;
template struct Quantized<4>;

}  // namespace causeway
