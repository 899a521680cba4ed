// Elementwise functions over the vector type.
#pragma once

#include <cmath>
#include <limits>

#include "simd.h"

namespace causeway {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// e^x to about an ulp, or if Rough to better than f16 can hold. Exactly 0 below -87, so that a
// masked score adds nothing. NaN stays NaN.
template <bool Rough = false>
INLINE Floats exp(Floats x) {
  constexpr float kLowest = -87.0f, kHighest = 88.0f;
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  constexpr float kTaylor[] = {1.0f, 1.0f, 0.5f, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720};
  constexpr float kMinimax[] = {0.999928f, 1.000164f, 0.504964f, 0.165668f};
  const float* terms = Rough ? kMinimax : kTaylor;
  constexpr int kDegree = Rough ? 3 : 6;
  Floats bounded = min(splat(kHighest), x);
  Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  Floats twos = shifted - kRounder;
  Floats rest = fma(twos, splat(-kLn2High), bounded);
  if constexpr (!Rough) rest = fma(twos, splat(-kLn2Low), rest);
  Floats series = splat(terms[kDegree]);
  UNROLL for (int i = kDegree - 1; i >= 0; --i)
    series = fma(series, rest, splat(terms[i]));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < kLowest ? Floats{} : series * power;
}

// cap * tanh(x / cap)
INLINE Floats soft_cap(Floats x, float cap) { return cap - 2 * cap / (exp(x * (2 / cap)) + 1); }

// kClampedSwiglu is gpt-oss's. It also changes the value that it gates: see `gated_value`.
enum class Activation { kNone, kSilu, kGeluTanh, kGelu, kRelu, kSigmoid, kClampedSwiglu };

constexpr float kSwigluLimit = 7, kSwigluSlope = 1.702f;

INLINE Floats activate(Floats x, Activation activation) {
  switch (activation) {
    case Activation::kSilu:
      return x / (exp(-x) + 1);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u
      return x / (exp(-1.59576912f * x * (x * x * 0.044715f + 1)) + 1);
    case Activation::kGelu:
      for (int i = 0; i < kLanes; ++i) x[i] *= 0.5f * (1 + std::erf(x[i] * 0.70710678f));
      return x;
    case Activation::kRelu:
      return max(Floats{}, x);
    case Activation::kSigmoid:
      return 1 / (exp(-x) + 1);
    case Activation::kClampedSwiglu:
      x = min(splat(kSwigluLimit), x);
      return x / (exp(-kSwigluSlope * x) + 1);
    case Activation::kNone:
      break;
  }
  return x;
}

INLINE Floats gated_value(Floats x, Activation activation) {
  if (activation != Activation::kClampedSwiglu) return x;
  return max(splat(-kSwigluLimit), min(splat(kSwigluLimit), x)) + 1;
}

}  // namespace causeway
