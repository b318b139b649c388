// Vectors of floats as wide as this CPU's registers, in the extension that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define AVX512
#include <immintrin.h>
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

#if defined(AVX512) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INF = __builtin_inff();

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
  static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints v;
  memcpy(&v, numbers, sizeof v);
  return v;
}

// The first `n` lanes of `v`, and `rest` in the others.
INLINE Floats first(Floats v, int n, float rest = 0) {
  return n >= LANES ? v : lane_numbers() < n ? v : splat(rest);
}

// The first `bytes` of a vector, and zeros after them.
template <class Vector>
INLINE Vector load_bytes(const void* from, int bytes) {
#ifdef AVX512
  if (bytes < int(sizeof(Vector))) {
    if constexpr (sizeof(Vector) == 64)
      return (Vector)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
    else
      return (Vector)_mm256_maskz_loadu_epi8((1u << bytes) - 1, from);
  }
  bytes = sizeof(Vector);
#endif
  Vector v{};
  memcpy(&v, from, bytes);
  return v;
}

template <class Vector>
INLINE void store_bytes(void* to, Vector v, int bytes) {
#ifdef AVX512
  if (bytes < int(sizeof(Vector))) {
    if constexpr (sizeof(Vector) == 64)
      return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, (__m512i)v);
    else
      return _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, (__m256i)v);
  }
  bytes = sizeof(Vector);
#endif
  memcpy(to, &v, bytes);
}

INLINE Floats load(const float* from, int n = LANES) { return load_bytes<Floats>(from, 4 * n); }
INLINE void store(float* to, Floats v, int n = LANES) { store_bytes(to, v, 4 * n); }

INLINE Floats from_bf16(Halves halves) {
#ifdef AVX512
  return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#else
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

INLINE Halves to_bf16(Floats v) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh((__m512)v);
#else
  Words bits = (Words)v;
  Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Words{} + 0x7fc0, Halves);
#endif
}

// Lane `i` of the result is lane `from[i]` of `a` and `b` laid end to end.
template <class Vector>
INLINE Vector pick(Vector a, Vector b, Ints from) {
#ifdef __clang__
  Vector v;
#pragma unroll
  for (int i = 0; i < LANES; i++) v[i] = from[i] < LANES ? a[from[i]] : b[from[i] - LANES];
  return v;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

template <class Combine>
INLINE float fold(Floats v, Combine combine) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2) v = combine(v, pick(v, v, lane_numbers() ^ half));
  return v[0];
}

INLINE float total(Floats v) {
  return fold(v, [](Floats a, Floats b) { return a + b; });
}

INLINE float largest(Floats v) {
  return fold(v, [](Floats a, Floats b) { return a > b ? a : b; });
}

// Calls `body(column, lanes)` along a row. Only the last call has a variable number of lanes.
template <class Body>
INLINE void along(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + LANES <= width; column += LANES) body(column, LANES);
  if (column < width) body(column, int(width - column));
}

#define EACH(column, lanes) [&](int64_t column, int lanes) __attribute__((always_inline))

// exp(x) for x <= 0, to two units in the last place. NaN stays NaN. Results under 1e-26 become 0:
// they would turn subnormal in later products, which a CPU handles a hundred times more slowly.
INLINE Floats exp_negative(Floats x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  Floats shifted = x * 1.44269504f + ROUNDER;
  Floats n = shifted - ROUNDER;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Floats p = r * (1.f / 5040) + 1.f / 720;
  p = ((((p * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1;
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -60.f ? Floats{} : (p * r + 1) * power;
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
