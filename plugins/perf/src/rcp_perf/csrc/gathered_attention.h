// Attention for decoding: a few queries read listed rows of a cache, where those rows lie.
#pragma once

#include "matrix.h"

// Lane `i` of the result is the total of `v[i]`.
INLINE Floats totals(Floats (&v)[LANES]) {
  const Ints even = lane_numbers() * 2;
#pragma GCC unroll 4
  for (int count = LANES / 2; count > 0; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; i++)
      v[i] = pick(v[2 * i], v[2 * i + 1], even) + pick(v[2 * i], v[2 * i + 1], even + 1);
  return v[0];
}

// `rows` is [queries / group, length], in range or negative. A row of a matrix holds all heads.
extern "C" Status gathered_attention(int64_t threads, int64_t queries, int64_t group, int64_t length,
                                     int64_t heads, int64_t width, Matrix query, Matrix key,
                                     Matrix value, const int64_t* rows, Matrix out) {
  // Rows are read whole, one after another, since they lie far apart and seldom in a near cache.
  const int64_t padded = round_up(length, LANES), wide = round_up(width, LANES);
  const int64_t room = heads * (padded + 2 * wide + LANES * LANES);
  const float scale = 1 / __builtin_sqrtf(width);
  Scratch scratch(threads * room);
  if (!scratch.data) return OUT_OF_MEMORY;
  float* const memory = scratch.data;
  each_row_by_thread(threads, queries, length * heads * width, [=](int64_t thread, int64_t q) {
    const int64_t* listed = rows + q / group * length;
    float *const scores = memory + thread * room, *const own = scores + heads * padded;
    float *const mixed = own + heads * wide, *const products = mixed + heads * wide;
    for (int64_t h = 0; h < heads; h++)
      along(width, EACH(c, n) {
        store(own + h * wide + c, query.get(q, h * width + c, n) * scale);
        store(mixed + h * wide + c, Floats{});
      });
    for (int64_t start = 0; start < length; start += LANES) {
      Ints seen{};
      for (int j = 0; j < least(LANES, length - start); j++) {
        if (listed[start + j] < 0) continue;
        seen[j] = -1;
        const Matrix row = key.from(listed[start + j], 0);
        for (int64_t c = 0; c < heads * width; c += 16)
          __builtin_prefetch(value.from(listed[start + j], c).data);
        for (int64_t h = 0; h < heads; h++) {
          Floats sum{};
          along(width, EACH(c, n) { sum += load(own + h * wide + c) * row.get(0, h * width + c, n); });
          store(products + (h * LANES + j) * LANES, sum);
        }
      }
      for (int64_t h = 0; h < heads; h++) {
        Floats sums[LANES];
        memcpy(sums, products + h * LANES * LANES, sizeof sums);
        store(scores + h * padded + start, seen ? totals(sums) : splat(-INF));
      }
    }
    for (float* p = scores; p < own; p += padded) {
      Floats peaks = splat(-INF), mass{};
      for (int64_t j = 0; j < padded; j += LANES) peaks = larger(peaks, load(p + j));
      const float peak = largest(peaks);
      for (int64_t j = 0; j < padded; j += LANES) {
        const Floats e = exp_negative(load(p + j) - peak);
        store(p + j, e);
        mass += e;
      }
      const float share = 1 / total(mass);
      for (int64_t j = 0; j < padded; j += LANES) store(p + j, load(p + j) * share);
    }
    for (int64_t j = 0; j < length; j++) {
      if (listed[j] < 0) continue;
      const Matrix row = value.from(listed[j], 0);
      for (int64_t h = 0; h < heads; h++) {
        const float weight = scores[h * padded + j];
        float* const sum = mixed + h * wide;
        along(width, EACH(c, n) { store(sum + c, load(sum + c) + weight * row.get(0, h * width + c, n)); });
      }
    }
    for (int64_t h = 0; h < heads; h++)
      along(width, EACH(c, n) { out.put(q, h * width + c, n, load(mixed + h * wide + c)); });
  });
  return OK;
}
