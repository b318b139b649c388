// Vectors of floats as wide as this CPU's registers, in the extension that GCC and Clang share.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float INF = __builtin_inff();

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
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

INLINE Floats load(const float* from, int n = LANES) {
  Floats v{};
  memcpy(&v, from, 4 * n);
  return v;
}

INLINE void store(float* to, Floats v, int n = LANES) { memcpy(to, &v, 4 * n); }

// Folds the lanes as a tree, which the compiler turns into shuffles.
template <class Combine>
INLINE float fold(Floats v, Combine combine) {
  float lanes[LANES];
  store(lanes, v);
#pragma GCC unroll 4
  for (int half = LANES / 2; half > 0; half /= 2)
    for (int i = 0; i < half; i++) lanes[i] = combine(lanes[i], lanes[i + half]);
  return lanes[0];
}

INLINE float total(Floats v) {
  return fold(v, [](float a, float b) { return a + b; });
}

INLINE float largest(Floats v) {
  return fold(v, [](float a, float b) { return a > b ? a : b; });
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
