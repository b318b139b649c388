// Dropout whose mask is a hash of (seed, row, column). The backward pass computes it again instead
// of storing it, and it does not depend on threads or vector width. `triton/dropout.py` has the
// same hash.
#pragma once

#include "matrix.h"

struct Dropout {
  const int64_t* seed;  // null for no dropout
  uint32_t threshold;   // an element is dropped if its 24 random bits are below this
  float scale;
};

class RowMask {
 public:
  INLINE RowMask(Dropout dropout, int64_t row) : dropout(dropout) {
    // SplitMix64 gives the row two keys.
    uint64_t z = (dropout.seed ? *dropout.seed : 0) + uint64_t(row) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    z ^= z >> 31;
    start = uint32_t(z);
    twist = uint32_t(z >> 32);
  }

  INLINE Floats apply(Floats x, int64_t column) const {
    if (!dropout.seed) return x;
    // MurmurHash3's finaliser. The second key keeps rows from being shifted copies of each other.
    Words h = (Words)lane_numbers() * 0x9e3779b9u + (uint32_t(column) * 0x9e3779b9u + start);
    h = (h ^ h >> 16) * 0x85ebca6bu + twist;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    return x * ((Ints)(h >> 8) < int32_t(dropout.threshold) ? Floats{} : splat(dropout.scale));
  }

 private:
  Dropout dropout;
  uint32_t start, twist;
};

extern "C" Status dropout(int64_t threads, int64_t rows, int64_t width, Matrix x, Dropout drop,
                          Matrix out) {
  each_row(threads, rows, width, [=](int64_t row) {
    RowMask mask(drop, row);
    along(width, EACH(c, n) { out.put(row, c, n, mask.apply(x.get(row, c, n), c)); });
  });
  return OK;
}
