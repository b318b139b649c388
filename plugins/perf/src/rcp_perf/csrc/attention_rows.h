// Which keys a block of queries sees, and the softmax over them.
#pragma once

#include "dropout.h"

// A row of `query`, `key` or `value` holds all heads of one token.
struct Attention {
  int64_t sequences, heads, key_heads, width, longest_keys, causal, runs;
  const int32_t *query_offsets, *key_offsets;
  const int32_t* spans;  // [query tokens, runs, 2], or null
  Matrix query, key, value;
  Dropout drop;
};

struct Range {
  int64_t start, end;

  INLINE int64_t size() const { return end - start; }
};

// Ranges start at multiples of this, and so at a whole vector of words.
constexpr int64_t GRAIN = 2 * LANES;

struct Sight {
  const Attention& a;
  int64_t start, keys;  // of one sequence: its first query, and its number of keys
  Range* ranges;        // room for one for each grain
  int64_t count = 0;

  const Range* begin() const { return ranges; }
  const Range* end() const { return ranges + count; }

  INLINE int64_t runs() const { return a.spans ? a.runs : 1; }

  INLINE Range run(int64_t query, int64_t number) const {
    if (!a.spans) return {0, a.causal ? least(keys, query + 1) : keys};
    const int32_t* span = a.spans + ((start + query) * a.runs + number) * 2;
    const int64_t from = most(0, span[0]);
    return {from, most(from, least(keys, span[1]))};
  }

  // Finds the ranges of keys that any of these queries sees.
  void cover(int64_t query, int64_t queries) {
    count = 0;
    if (!a.spans) {
      ranges[count++] = run(query + queries - 1, 0);
      return;
    }
    // For each grain, the farthest end of the runs that start in it. Then those that touch merge.
    const int64_t grains = (keys + GRAIN - 1) / GRAIN;
    for (int64_t g = 0; g < grains; g++) ranges[g] = {g * GRAIN, g * GRAIN};
    for (int64_t i = query; i < query + queries; i++)
      for (int64_t r = 0; r < a.runs; r++)
        if (Range seen = run(i, r); seen.size()) {
          Range& grain = ranges[seen.start / GRAIN];
          grain.end = most(grain.end, seen.end);
        }
    for (int64_t g = 0; g < grains; g++) {
      const Range next = ranges[g];
      if (!next.size()) continue;
      if (count && next.start <= ranges[count - 1].end)
        ranges[count - 1].end = most(ranges[count - 1].end, next.end);
      else
        ranges[count++] = next;
    }
  }

  // Calls `body(key)` at each vector of the ranges.
  template <class Body>
  INLINE void each(Body body) const {
    for (Range range : *this)
      for (int64_t c = range.start; c < range.end; c += LANES) body(c);
  }

#define EACH_KEY(key) [&](int64_t key) __attribute__((always_inline))

  // Turns a query's scores into exponentials, which are zero for hidden keys. Returns 1 / their sum.
  INLINE float exponentials(int64_t query, float* scores, float scale) const {
    Floats peaks = splat(-INF), sum{};
    const Range opening = run(query, 0);
    each(EACH_KEY(c) {
      Floats all = load(scores + c) * scale, seen = all;
      if (c < opening.start || c + LANES > opening.end) {
        seen = splat(-INF);
        for (int64_t r = 0; r < runs(); r++) {
          const Range range = run(query, r);
          seen = (Words)(lane_numbers() + int32_t(c - range.start)) < uint32_t(range.size()) ? all : seen;
        }
      }
      store(scores + c, seen);
      peaks = larger(peaks, seen);
    });
    const float peak = largest(peaks);
    each(EACH_KEY(c) {
      Floats e = exp_negative(load(scores + c) - peak);
      store(scores + c, e);
      sum += e;
    });
    return 1 / total(sum);
  }
};
