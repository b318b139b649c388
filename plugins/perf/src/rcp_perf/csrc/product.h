// Products of small matrices that are already in cache, where a BLAS call costs more than the sums.
#pragma once

#include "simd.h"

constexpr int TILE_ROWS = 4;
// A tile's sums and one row of the right factor must fit the registers: 32 with AVX-512, else 16.
constexpr int TILE_VECTORS = LANES == 16 ? 4 : 2;

// The left factor is read an element at a time, so it may be transposed for free.
struct Left {
  const float* data;
  int64_t row_stride, column_stride;
};

struct Block {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Block from(int64_t row) const { return {(*this)[row], stride}; }
  Left left() const { return {data, stride, 1}; }
  Left transposed() const { return {data, 1, stride}; }
};

template <int VECTORS>
INLINE void strip(Left a, const float* b, int64_t b_stride, float* c, int64_t c_stride,
                  int64_t rows, int64_t depth, bool accumulate) {
  for (int64_t row = 0; row < rows; row += TILE_ROWS) {
    Floats sums[TILE_ROWS][VECTORS];
#pragma GCC unroll 16
    for (int t = 0; t < TILE_ROWS * VECTORS; t++) {
      int i = t / VECTORS, j = t % VECTORS;
      sums[i][j] = accumulate ? load(c + (row + i) * c_stride + j * LANES) : Floats{};
    }
    const float* left = a.data + row * a.row_stride;
    const float* right = b;
    for (int64_t d = 0; d < depth; d++, left += a.column_stride, right += b_stride) {
#pragma GCC unroll 16
      for (int t = 0; t < TILE_ROWS * VECTORS; t++) {
        int i = t / VECTORS, j = t % VECTORS;
        sums[i][j] += left[i * a.row_stride] * load(right + j * LANES);
      }
    }
#pragma GCC unroll 16
    for (int t = 0; t < TILE_ROWS * VECTORS; t++) {
      int i = t / VECTORS, j = t % VECTORS;
      store(c + (row + i) * c_stride + j * LANES, sums[i][j]);
    }
  }
}

// c = a b, or c += a b. `rows` is rounded up to whole tiles and `columns` to whole vectors: the
// blocks must have room for that, and what lands in the margin means nothing.
static void product(Left a, Block b, Block c, int64_t rows, int64_t columns, int64_t depth,
                    bool accumulate = false) {
  for (int64_t at = 0; at < columns;) {
    int64_t vectors = least(TILE_VECTORS, (columns - at + LANES - 1) / LANES);
    auto run = vectors == 1 ? strip<1> : vectors == 2 ? strip<2> : vectors == 3 ? strip<3> : strip<4>;
    run(a, b.data + at, b.stride, c.data + at, c.stride, rows, depth, accumulate);
    at += vectors * LANES;
  }
}
