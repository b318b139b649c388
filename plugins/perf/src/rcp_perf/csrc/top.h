// The largest log-probabilities of each row, without writing the others.
#pragma once

#include <algorithm>

#include "matrix.h"

// `count` is at most `width`, and the `banned` ids are in range. `best` and `ids` are [rows, count].
extern "C" Status top_log_softmax(int64_t threads, int64_t rows, int64_t width, int64_t count,
                                  Matrix logits, int64_t bans, const int64_t* banned, float* best,
                                  int64_t* ids) {
  // Columns are dealt out to groups. The largest values lie in the groups with the largest maxima.
  constexpr int GROUPS = 64;
  const int64_t padded = round_up(width, GROUPS);
  Scratch scratch(threads * 2 * padded);
  float* const memory = scratch.data;
  if (!memory) return OUT_OF_MEMORY;
  each_row_by_thread(threads, rows, width, [=](int64_t thread, int64_t row) {
    float* const z = memory + thread * 2 * padded;
    Floats peaks = splat(-INF), exps{};
    std::fill(z + width, z + padded, -INF);
    along(width, EACH(c, n) {
      const Floats v = first(logits.get(row, c, n), n, -INF);
      store(z + c, v);
      peaks = larger(v, peaks);
    });
    const float peak = largest(peaks);
    for (int64_t j = 0; j < bans; j++) {
      exps += first(exp_negative(splat(z[banned[j]] - peak)), 1);
      z[banned[j]] = -INF;
    }
    float maxima[GROUPS];
    std::fill_n(maxima, GROUPS, -INF);
    for (int64_t c = 0; c < padded; c += GROUPS)
      for (int g = 0; g < GROUPS; g += LANES) {
        const Floats v = load(z + c + g);
        exps += exp_negative(v - peak);
        store(maxima + g, larger(v, load(maxima + g)));
      }
    const float log_mass = __builtin_logf(total(exps));

    // The largest maximum that `count` of them reach. Sorting would mispredict too many branches.
    Floats floors = splat(-INF);
    for (int g = 0; g < GROUPS; g += LANES) {
      const Floats own = load(maxima + g);
      Ints reached{};
      for (float other : maxima) reached -= other >= own;
      floors = larger(floors, reached >= int32_t(count) ? own : floors);
    }
    const float floor = largest(floors);
    int32_t *const found = (int32_t*)(z + padded), *end = found;
    for (int g = 0; g < GROUPS; g++)
      if (maxima[g] >= floor)
        for (int64_t c = g; c < width; c += GROUPS) *end = c, end += z[c] >= floor;
    // Only a NaN leaves fewer, and it makes every result NaN.
    const int64_t sorted = least(count, end - found);
    std::partial_sort(found, found + sorted, end, [z](int32_t a, int32_t b) {
      return z[a] > z[b] || (z[a] == z[b] && a < b);
    });
    for (int64_t j = 0; j < count; j++) {
      const int64_t id = ids[row * count + j] = j < sorted ? found[j] : j;
      best[row * count + j] = z[id] - peak - log_mass;
    }
  });
  return OK;
}
