// The thin vector type that every kernel is written over.
//
// Arithmetic, comparisons and `?:` come from the compiler's vector extensions. This file holds the
// few operations that they cannot express, and is the only one that names an instruction set.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#if defined(CAUSEWAY_PORTABLE)
#elif defined(__AVX512BW__)
#define CAUSEWAY_AVX512
#elif defined(__AVX2__)
#define CAUSEWAY_AVX2
#elif defined(__aarch64__)
#define CAUSEWAY_NEON
#endif

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(CAUSEWAY_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace causeway {

// kTileRows rows of sums fill the registers, less those that hold weights and inputs.
#if defined(CAUSEWAY_AVX512)
constexpr int kVectorBytes = 64, kTileRows = 12;
#elif defined(CAUSEWAY_AVX2)
constexpr int kVectorBytes = 32, kTileRows = 3;
#elif defined(CAUSEWAY_NEON)
constexpr int kVectorBytes = 16, kTileRows = 3;
#else
constexpr int kVectorBytes = 16, kTileRows = 1;
#endif
constexpr int kLanes = kVectorBytes / 4;
constexpr int kCacheLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));  // one to a float lane
using LaneBytes = int8_t __attribute__((vector_size(kLanes)));

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

template <class Vector = Floats>
INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat(uint32_t x) { return x - Words{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// To the nearest whole number, for values well inside an int's range.
INLINE Floats round(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

// 0, 1, 2, ...
template <class Vector = Ints>
INLINE Vector iota() {
  Vector vector{};
  UNROLL for (unsigned i = 0; i < sizeof vector / sizeof vector[0]; ++i)
    vector[i] = i;
  return vector;
}

// Combines the lanes pairwise, in a fixed order.
template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  store(quads, x);
  UNROLL for (int n = kLanes / 8; n > 0; n /= 2) {
    UNROLL for (int i = 0; i < n; ++i)
      quads[i] = combine(quads[i], quads[i + n]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

INLINE float sum(Floats x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}

INLINE float largest(Floats x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// a * b + c. The build forbids the compiler to fuse on its own, so only this rounds once.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(CAUSEWAY_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(CAUSEWAY_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(CAUSEWAY_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The same, for a sum that lives through a loop. With AVX2's 16 registers, GCC otherwise moves sums
// from one to another, and ends by spilling some.
INLINE Floats fma_in_place(Floats a, Floats b, Floats sum) {
#if defined(CAUSEWAY_AVX2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// a & Mask. With just 16 registers the mask is better left in memory, where GCC will not leave it.
template <uint32_t Mask>
INLINE Words masked(Words a) {
#if defined(CAUSEWAY_AVX2)
  static constexpr Words kMask = Mask - Words{};
  asm("vpand %2, %1, %0" : "=x"(a) : "x"(a), "m"(kMask));
  return a;
#else
  return a & Mask;
#endif
}

// Each lane of `a` and `b` is a pair of bf16; adds both products to the lane of `c`.
#if defined(CAUSEWAY_AVX512) && defined(__AVX512BF16__)
#define CAUSEWAY_BF16_DOT
constexpr bool kHasBf16Dot = true;
INLINE Floats dot_pairs(Words a, Words b, Floats c) {
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kHasBf16Dot = false;
Floats dot_pairs(Words a, Words b, Floats c);  // never called
#endif

// Adds four products of bytes, all within ±127, to each lane of `c`. VNNI wants its weights
// unsigned, so there they are stored plus kByteBias, and the caller takes that off again.
#if defined(CAUSEWAY_AVX512) && defined(__AVX512VNNI__)
constexpr int kByteBias = 128;
#else
constexpr int kByteBias = 0;
#endif

#if defined(CAUSEWAY_AVX2)
// Whole numbers may be added in any order, and GCC picks one that spills registers.
INLINE Ints add_in_place(Ints a, Ints sum) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(a));
  return sum;
}
#endif

INLINE Ints dot_bytes(Bytes weights, Bytes inputs, Ints c) {
#if defined(CAUSEWAY_AVX512) && defined(__AVX512VNNI__)
  return (Ints)_mm512_dpbusd_epi32((__m512i)c, (__m512i)weights, (__m512i)inputs);
#elif defined(CAUSEWAY_AVX512)
  __m512i w = (__m512i)weights, x = (__m512i)inputs;
  x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), x);
  return c + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(CAUSEWAY_AVX2)
  __m256i w = (__m256i)weights;
  __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)inputs, w));
  return add_in_place((Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)), c);
#elif defined(CAUSEWAY_NEON) && defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(c, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(CAUSEWAY_NEON)
  int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  return vpadalq_s16(c, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#else
  for (int i = 0; i < kVectorBytes; ++i) c[i / 4] += int8_t(weights[i]) * int8_t(inputs[i]);
  return c;
#endif
}

// The same for two vectors at once, of weights from -32 to 31 that are stored plus kSmallBias.
// Without VNNI that is far quicker: they need no signs moved, and four products fit 16 bits.
#if defined(CAUSEWAY_AVX512) || defined(CAUSEWAY_AVX2)
constexpr int kSmallBias = 32;
#else
constexpr int kSmallBias = 0;
#endif

INLINE Ints dot_small_bytes(Bytes w0, Bytes x0, Bytes w1, Bytes x1, Ints c) {
#if defined(CAUSEWAY_AVX512) && !defined(__AVX512VNNI__)
  __m512i fours = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)w0, (__m512i)x0),
                                   _mm512_maddubs_epi16((__m512i)w1, (__m512i)x1));
  return c + (Ints)_mm512_madd_epi16(fours, _mm512_set1_epi16(1));
#elif defined(CAUSEWAY_AVX2)
  __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)w0, (__m256i)x0),
                                   _mm256_maddubs_epi16((__m256i)w1, (__m256i)x1));
  return add_in_place((Ints)_mm256_madd_epi16(fours, _mm256_set1_epi16(1)), c);
#else
  return dot_bytes(w1, x1, dot_bytes(w0, x0, c));
#endif
}

INLINE Floats widen(const float* from) { return load(from); }

INLINE Floats widen(const F16* from) {
#if defined(CAUSEWAY_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(CAUSEWAY_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(CAUSEWAY_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  Words bits = __builtin_convertvector(load<Halves>(from), Words);
  Words magnitude = (bits & 0x7fff) << 13;
  Words finite = (Words)((Floats)magnitude * 0x1p112f);  // moves the exponent's bias from 15 to 127
  Words value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite;
  return (Floats)(value | (bits & 0x8000) << 16);
#endif
}

// Stores a vector as the type that `to` points at, rounding to nearest even.
INLINE void narrow(float* to, Floats x) { store(to, x); }

INLINE void narrow(Bf16* to, Floats x) {
#if defined(CAUSEWAY_BF16_DOT)
  store(to, _mm512_cvtneps_pbh(x));
#else
  Words bits = (Words)x;
  store(to, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves));
#endif
}

// `x` must lie within f16's range.
INLINE void narrow(F16* to, Floats x) {
#if defined(CAUSEWAY_AVX512)
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CAUSEWAY_AVX2)
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(CAUSEWAY_NEON)
  store(to, vcvt_f16_f32(x));
#else
  Words bits = (Words)((Floats)((Words)x & 0x7fffffff) * 0x1p-112f);
  Words rounded = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  store(to, __builtin_convertvector(rounded | ((Words)x >> 16 & 0x8000), Halves));
#endif
}

// A table of 16 bytes, repeated across the vector, as `look_up` wants it.
INLINE Bytes load_table(const void* table) {
  uint8_t repeated[kVectorBytes];
  UNROLL for (int i = 0; i < kVectorBytes; i += 16)
    std::memcpy(repeated + i, table, 16);
  return load<Bytes>(repeated);
}

// table[index] for each byte; indices are below 16.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(CAUSEWAY_AVX512)
  return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(CAUSEWAY_AVX2)
  return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(CAUSEWAY_NEON)
  return vqtbl1q_u8(table, indices);
#else
  Bytes found{};
  for (int i = 0; i < kVectorBytes; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

// Joins low and high bytes into 16-bit values: of every 16 bytes, the first 8 or the second 8.
template <bool Second>
INLINE Shorts zip(Bytes low, Bytes high) {
#if defined(CAUSEWAY_AVX512)
  return (Shorts)(Second ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                         : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
#elif defined(CAUSEWAY_AVX2)
  return (Shorts)(Second ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                         : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
#elif defined(CAUSEWAY_NEON)
  return (Shorts)(Second ? vzip2q_u8(low, high) : vzip1q_u8(low, high));
#else
  Shorts joined{};
  for (int i = 0; i < 8; ++i) joined[i] = low[8 * Second + i] | high[8 * Second + i] << 8;
  return joined;
#endif
}

// The reverse, for values below 256: of every 16 bytes, 8 come from `first` and 8 from `second`.
INLINE Bytes unzip(Shorts first, Shorts second) {
#if defined(CAUSEWAY_AVX512)
  return (Bytes)_mm512_packus_epi16((__m512i)first, (__m512i)second);
#elif defined(CAUSEWAY_AVX2)
  return (Bytes)_mm256_packus_epi16((__m256i)first, (__m256i)second);
#else
  Bytes bytes{};
  for (int i = 0; i < 8; ++i) bytes[i] = first[i], bytes[8 + i] = second[i];
  return bytes;
#endif
}

// Tells the core that this thread is spinning.
INLINE void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace causeway
