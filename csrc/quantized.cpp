// Choosing the scales and codes of lossy weights. Each lane works on a column of its own.
#include "quantized.h"

#include "functions.h"

namespace causeway {
namespace {

using SignedBytes = int8_t __attribute__((vector_size(kVectorBytes)));

// A step's weights, rounded: four to a lane, as they are stored.
struct Rounded {
  Bytes levels, codes;

  INLINE Floats level(int input) const {
    return __builtin_convertvector((Ints)((Words)levels << (24 - 8 * input)) >> 24, Floats);
  }
};

// Twice the least value that rounds to each level, plus 64.
constexpr auto kThresholds = [] {
  std::array<uint8_t, 16> found{};
  for (int code = 1; code < 16; ++code) found[code] = kLevels[code - 1] + kLevels[code] + 64;
  return found;
}();

// weights: [kStep, kPanel]
template <int Bits>
INLINE Rounded nearest(const float* weights, Floats stretch) {
  Words bytes{};
  UNROLL for (int input = 0; input < kStep; ++input) {
    const Floats x = load(weights + input * kPanel) * stretch;
    const Floats whole = Bits == 8
                             ? round(max(min(x, splat(127.0f)), splat(-127.0f)))
                             : max(min(fma(x, splat(2.0f), splat(65.0f)), splat(127.0f)), Floats{});
    bytes |= ((Words) __builtin_convertvector(whole, Ints) & 0xff) << 8 * input;
  }
  if constexpr (Bits == 8) return {(Bytes)bytes, (Bytes)bytes + uint8_t(kByteBias)};
  Bytes codes{};  // by bisection
  UNROLL for (uint8_t bit = 8; bit > 0; bit /= 2) {
    const Bytes threshold = look_up(load_table(kThresholds.data()), codes | bit);
    codes |= (Bytes)((SignedBytes)bytes > (SignedBytes)threshold) & bit;
  }
  return {look_up(load_table(kLevels.data()), codes), codes};
}

}  // namespace

// The largest weight is put near the lowest level, at several distances. For each, the scale that
// fits its codes best is a least-squares one, and the try that leaves the least error wins.
template <int Bits>
void quantize_group(const float* weights, int tries, uint8_t* to) {
  constexpr float kMiddle = Bits == 8 ? -125.8f : -32.0f, kRange = Bits == 8 ? 2.8f : 9.7f;
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const float* own = weights + vector * kLanes;
    auto weight = [&](int input) INLINED { return load(own + input * kPanel); };
    Floats peak{}, faults{};
    for (int i = 0; i < kGroup; ++i) {
      peak = weight(i) * weight(i) > peak * peak ? weight(i) : peak;
      faults += weight(i) * 0.0f;
    }
    Floats least = splat(kInfinity), best_scale{};
    Words best_codes[kGroupSteps] = {};
    for (int attempt = 0; attempt < tries; ++attempt) {
      const float place = kMiddle + kRange * ((attempt + 0.5f) / tries - 0.5f);
      Floats stretch = peak == 0 ? Floats{} : place / peak;
      Floats levels[kGroup], fit{}, norm{}, error{};
      Words codes[kGroupSteps];
      for (int step = 0; step < kGroupSteps; ++step) {
        const Rounded rounded = nearest<Bits>(own + step * kStepWeights, stretch);
        codes[step] = (Words)rounded.codes;
        UNROLL for (int i = step * kStep; i < (step + 1) * kStep; ++i) {
          levels[i] = rounded.level(i - step * kStep);
          fit = fma(levels[i], weight(i), fit);
          norm = fma(levels[i], levels[i], norm);
        }
      }
      F16 stored[kLanes];
      narrow(stored, norm > 0 ? max(min(fit / norm, splat(65504.0f)), splat(-65504.0f)) : Floats{});
      Floats scale = widen(stored);
      for (int i = 0; i < kGroup; ++i) {
        Floats miss = fma(levels[i], -scale, weight(i));
        error = fma(miss, miss, error);
      }
      for (int step = 0; step < kGroupSteps; ++step) {
        best_codes[step] = error < least ? codes[step] : best_codes[step];
      }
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
      const Words packed = best_codes[first] | (Bits == 4 ? best_codes[first + 1] << 4 : Words{});
      store(to + Quantized<Bits>::kScaleBytes +
                (first / kShare * kPanelVectors + vector) * kVectorBytes,
            packed);
    }
  }
}

template void quantize_group<8>(const float*, int, uint8_t*);
template void quantize_group<4>(const float*, int, uint8_t*);

}  // namespace causeway
