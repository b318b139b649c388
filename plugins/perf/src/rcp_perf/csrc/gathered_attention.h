// Attention for decoding: a few queries read listed rows of a cache, where those rows lie.
#pragma once

#include "matrix.h"

// `rows` is [queries / group, length], in range or negative. A row of a matrix holds all heads.
extern "C" Status gathered_attention(int64_t threads, int64_t queries, int64_t group, int64_t length,
                                     int64_t heads, int64_t width, Matrix query, Matrix key,
                                     Matrix value, const int64_t* rows, Matrix out) {
  const int64_t padded = round_up(length, LANES), room = heads * padded + round_up(width, LANES);
  const float scale = 1 / __builtin_sqrtf(width);
  Scratch scratch(threads * room);
  if (!scratch.data) return OUT_OF_MEMORY;
  float* const memory = scratch.data;
  each_row_by_thread(threads, queries, length * heads * width, [=](int64_t thread, int64_t q) {
    const int64_t* listed = rows + q / group * length;
    float *const scores = memory + thread * room, *const own = scores + heads * padded;
    for (int64_t h = 0; h < heads; h++) {
      const int64_t at = h * width;
      float* const p = scores + h * padded;
      along(width, EACH(c, n) { store(own + c, query.get(q, at + c, n) * scale); });
      for (int64_t j = 0; j < padded; j++) {
        p[j] = -INF;
        if (j >= length || listed[j] < 0) continue;
        Floats sum{};
        along(width, EACH(c, n) { sum += load(own + c) * key.get(listed[j], at + c, n); });
        p[j] = total(sum);
      }
      Floats peaks = splat(-INF), mass{};
      for (int64_t j = 0; j < padded; j += LANES) peaks = larger(peaks, load(p + j));
      const float peak = largest(peaks);
      for (int64_t j = 0; j < padded; j += LANES) {
        const Floats e = exp_negative(load(p + j) - peak);
        store(p + j, e);
        mass += e;
      }
      const float share = 1 / total(mass);
      along(width, EACH(c, n) {
        Floats sum{};
        for (int64_t j = 0; j < length; j++)
          if (listed[j] >= 0) sum += p[j] * value.get(listed[j], at + c, n);
        out.put(q, at + c, n, sum * share);
      });
    }
  });
  return OK;
}
