// What every matrix product is made of: factors packed as 32-bit words, and a tile of sums held in
// registers. A word is one fp32 element or, with `PAIRS`, two bf16 elements adjacent in depth.
#pragma once

#include "matrix.h"

// On Intel's processors, which have AMX instead, the instruction for pairs gains nothing.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define HAS_PAIRS
constexpr bool FAST_PAIRS = true;
#else
constexpr bool FAST_PAIRS = false;
#endif

// A tile's sums and one row of the right factor must fit the registers. A strip has fewer rows.
constexpr int TILE_VECTORS = REGISTERS == 32 ? 4 : 2, STRIP_VECTORS = REGISTERS == 32 ? 4 : 3;

// Rows of words or of fp32 sums, with room for whole vectors.
struct Block {
  float* data;
  int64_t stride;

  INLINE float* operator[](int64_t row) const { return data + row * stride; }
  INLINE Block from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
  INLINE Matrix matrix() const { return {data, stride, false}; }
};

INLINE void transpose(Floats (&v)[LANES]) {
  const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * LANES, high = low + LANES / 2;
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Floats zipped[LANES];
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) zipped[i] = pick(v[i / 2], v[i / 2 + LANES / 2], i % 2 ? high : low);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) v[i] = zipped[i];
  }
}

template <bool PAIRS>
struct Pack {
  static constexpr int64_t PER_WORD = PAIRS ? 2 : 1;

  static INLINE int64_t words(int64_t depth) { return (depth + PER_WORD - 1) / PER_WORD; }

  // `from` is [count, depth], and `to` becomes [count, words].
  static void along_rows(Matrix from, int64_t count, int64_t depth, Block to) {
    for (int64_t i = 0; i < count; i++) {
      int64_t at = 0;
      for (; at + RUN <= depth; at += RUN) store(to[i] + at / PER_WORD, run(from, i, at, RUN));
      if (at < depth) store(to[i] + at / PER_WORD, run(from, i, at, depth - at));
    }
  }

  // `from` is [count, depth], and `to` becomes [words, count], with zeros up to whole vectors.
  static void turned(Matrix from, int64_t count, int64_t depth, Block to) {
    for (int64_t i = 0; i < count; i += LANES)
      for (int64_t at = 0; at < depth; at += RUN) {
        const int n = least(RUN, depth - at);
        Floats v[LANES];
#pragma GCC unroll 16
        for (int j = 0; j < LANES; j++) v[j] = i + j < count ? run(from, i + j, at, n) : Floats{};
        transpose(v);
#pragma GCC unroll 16
        for (int j = 0; j < LANES; j++) store(to[at / PER_WORD + j] + i, v[j]);
      }
  }

  // `from` is [depth, count], and `to` becomes [words, count].
  static void down_columns(Matrix from, int64_t count, int64_t depth, Block to) {
    for (int64_t at = 0; at < depth; at += PER_WORD)
      along(count, EACH(c, n) {
        Floats v = from.get(at, c, n);
        if constexpr (PAIRS) {
          Floats next = at + 1 < depth ? from.get(at + 1, c, n) : Floats{};
          if (!from.is_bf16) v = from_bf16(to_bf16(v)), next = from_bf16(to_bf16(next));
          v = (Floats)((Words)v >> 16 | (Words)next);
        }
        store(to[at / PER_WORD] + c, v);
      });
  }

 private:
  static constexpr int RUN = LANES * PER_WORD;

  // A vector of words from `n` adjacent elements.
  static INLINE Floats run(Matrix from, int64_t row, int64_t column, int n) {
#ifdef HAS_PAIRS
    if constexpr (PAIRS) {
      if (from.is_bf16) return load_bytes<Floats>(from.from(row, column).data, 2 * n);
      Floats high = n > LANES ? from.get(row, column + LANES, n - LANES) : Floats{};
      return (Floats)_mm512_cvtne2ps_pbh((__m512)high, (__m512)from.get(row, column, n));
    }
#endif
    return from.get(row, column, n);
  }
};

// The left factor is read a word at a time, so it may lie either way round.
struct Left {
  const float* data;
  int64_t row_stride, word_stride;

  static INLINE Left rows(Block block) { return {block.data, block.stride, 1}; }
  static INLINE Left columns(Block block) { return {block.data, 1, block.stride}; }
  INLINE Left from(int64_t row) const { return {data + row * row_stride, row_stride, word_stride}; }
};

template <bool PAIRS, int ROWS, int VECTORS>
struct Tile {
  Floats sums[ROWS][VECTORS];

  // Calls `body(row, column, sum)` for each vector of sums.
  template <class Body>
  INLINE void each(Body body) {
#pragma GCC unroll 32
    for (int t = 0; t < ROWS * VECTORS; t++)
      body(t / VECTORS, t % VECTORS * LANES, sums[t / VECTORS][t % VECTORS]);
  }

#define EACH_SUM(row, column, sum) [&](int row, int column, Floats& sum) __attribute__((always_inline))

  INLINE void add(Left a, Block b, int64_t words) {
    for (; words > 0; words--, a.data += a.word_stride, b.data += b.stride)
      each(EACH_SUM(i, c, sum) {
        uint32_t word;
        memcpy(&word, a.data + i * a.row_stride, 4);
        Floats left = (Floats)(Words{} + word), right = load(b.data + c);
#ifdef HAS_PAIRS
        if constexpr (PAIRS)
          sum = (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)left, (__m512bh)right);
        else
#endif
          sum += left * right;
      });
  }
};

template <bool PAIRS, int VECTORS>
void strip(Left a, Block b, Block c, int64_t rows, int64_t words, bool accumulate) {
  // Enough independent sums to hide the latency of adding to one.
  constexpr int ROWS = 2 * VECTORS <= TILE_VECTORS && LANES >= 8 ? 8 : 4;
  for (int64_t row = 0; row < rows; row += ROWS) {
    Tile<PAIRS, ROWS, VECTORS> tile;
    tile.each(EACH_SUM(i, j, sum) { sum = accumulate ? load(c[row + i] + j) : Floats{}; });
    tile.add(a.from(row), b, words);
    tile.each(EACH_SUM(i, j, sum) { store(c[row + i] + j, sum); });
  }
}

// c = a b, or c += a b, for blocks that are in cache. `rows` and `columns` are rounded up to at
// most whole vectors: the blocks must have room, and what lands in the margin means nothing.
template <bool PAIRS>
void small_product(Left a, Block b, Block c, int64_t rows, int64_t columns, int64_t words,
                   bool accumulate) {
  for (int64_t at = 0; at < columns;) {
    const int64_t left = (columns - at + LANES - 1) / LANES;
    const int64_t vectors = left == STRIP_VECTORS + 1 ? left / 2 : least(STRIP_VECTORS, left);
    auto run = vectors == 1   ? strip<PAIRS, 1>
               : vectors == 2 ? strip<PAIRS, 2>
               : vectors == 3 ? strip<PAIRS, 3>
                              : strip<PAIRS, 4>;
    run(a, b.from(0, at), c.from(0, at), rows, words, accumulate);
    at += vectors * LANES;
  }
}
