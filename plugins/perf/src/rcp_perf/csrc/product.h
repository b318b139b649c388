// The product of large matrices. Factors are rounded to bf16 as they are packed and sums are written
// in the type that is wanted, so autocast's copies of weights and gradients are never made.
//
// The right factor is packed a slab of columns at a time, for all threads. A thread then takes a
// block of rows. Each sum runs through the depth in order, whatever the threads and other rows.
#pragma once

#include "tile.h"

constexpr int TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES;
// A block of the left factor, and the sums that wait for its next one, stay in the second cache.
constexpr int64_t BLOCK_ROWS = 96, BLOCK_WORDS = 256, SLAB_COLUMNS = 1024, SLAB_WORDS = 1 << 20;

// out = left right + bias, or out += that.
struct Product {
  int64_t rows, columns, depth;
  Matrix left, right, bias, out;
  int64_t left_by_depth, right_by_depth;  // whether a row of the factor runs along the depth
  int64_t accumulate;
};

// The part of a product that one thread does at a time.
struct Task {
  int64_t row, rows, column, columns;
  const float* panels;  // each [words rounded up to whole vectors, PANEL]
};

template <bool PAIRS, bool BY_DEPTH>
void multiply(const Product& p, Task task, float* memory) {
  using Packed = Pack<PAIRS>;
  // With a power of two as their stride, the rows of a block would all fall in one cache set.
  const Block left{memory, BY_DEPTH ? BLOCK_WORDS + LANES : BLOCK_ROWS | LANES};
  float* const waiting = memory + (BLOCK_ROWS + LANES) * (BLOCK_WORDS + LANES);
  const int64_t all_words = Packed::words(p.depth);
  const Matrix bias = p.bias;
  const bool accumulate = p.accumulate;
  for (int64_t word = 0; word < all_words; word += BLOCK_WORDS) {
    const int64_t at = word * Packed::PER_WORD, words = least(BLOCK_WORDS, all_words - word);
    const int64_t depth = least(words * Packed::PER_WORD, p.depth - at);
    if (BY_DEPTH) Packed::along_rows(p.left.from(task.row, at), task.rows, depth, left);
    else Packed::down_columns(p.left.from(at, task.row), task.rows, depth, left);
    float* sums = waiting;
    for (int64_t column = 0; column < task.columns; column += PANEL) {
      const Block panel{(float*)task.panels + column * round_up(all_words, LANES) + word * PANEL, PANEL};
      const int64_t columns = task.columns - column;
      for (int64_t row = 0; row < task.rows; row += TILE_ROWS, sums += TILE_ROWS * PANEL) {
        const Matrix out = p.out.from(task.row + row, task.column + column);
        const int64_t rows = task.rows - row;
        Tile<PAIRS, TILE_ROWS, TILE_VECTORS> tile;
        if (word) tile.each(EACH_SUM(i, c, sum) { sum = load(sums + i * PANEL + c); });
        else tile.each(EACH_SUM(i, c, sum) { sum = Floats{}; });
        const bool last = word + words == all_words;
        if (last) tile.each(EACH_SUM(i, c, sum) { __builtin_prefetch(out.from(i, c).data, 1); });
        tile.add((BY_DEPTH ? Left::rows(left) : Left::columns(left)).from(row), panel, words);
        // The last sums pass through one tile's room, which stays in the first cache.
        alignas(64) float done[TILE_ROWS * PANEL];
        float* to = last ? done : sums;
        tile.each(EACH_SUM(i, c, sum) { store(to + i * PANEL + c, sum); });
        if (!last) continue;
        along(least(PANEL, columns), EACH(c, n) {
          Floats shift = bias ? bias.get(0, task.column + column + c, n) : Floats{};
          for (int64_t i = 0; i < least(TILE_ROWS, rows); i++) {
            Floats sum = load(done + i * PANEL + c) + shift;
            out.put(i, c, n, accumulate ? sum + out.get(i, c, n) : sum);
          }
        });
      }
    }
  }
}

template <bool PAIRS>
Status large_product(int64_t threads, const Product& p) {
  using Packed = Pack<PAIRS>;
  const int64_t words = Packed::words(p.depth);
  auto pieces = [](int64_t whole, int64_t piece) { return (whole + piece - 1) / piece; };
  const int64_t widest = least(SLAB_COLUMNS, most(256, SLAB_WORDS / words));
  const int64_t slab = round_up(pieces(p.columns, pieces(p.columns, widest)), PANEL);
  // Equally many blocks for each thread. If there are too few rows, threads divide the columns.
  const int64_t fewest = pieces(p.rows, BLOCK_ROWS), groups = most(1, threads / fewest);
  const int64_t height = round_up(pieces(p.rows, round_up(fewest, threads / groups)), TILE_ROWS);
  const int64_t blocks = pieces(p.rows, height);
  const int64_t own = (BLOCK_ROWS + LANES) * (BLOCK_WORDS + LANES) + BLOCK_ROWS * SLAB_COLUMNS;
  const int64_t room = round_up(words, LANES);
  Scratch scratch(slab * room + threads * own);
  if (!scratch.data) return OUT_OF_MEMORY;
  if (p.rows * p.columns * p.depth <= 64 * THREADED_ELEMENTS) threads = 1;
  for (int64_t start = 0; start < p.columns; start += slab) {
    const int64_t columns = least(slab, p.columns - start), panels = pieces(columns, PANEL);
    // A run of the depth at a time, so that a factor is read along its rows either way.
    constexpr int64_t RUN = 2 * LANES;
    const int64_t runs = p.right_by_depth ? 1 : pieces(p.depth, RUN);
    each_row(threads, runs * panels, THREADED_ELEMENTS, [&](int64_t number) {
      const int64_t panel = number % panels, at = number / panels * RUN;
      const int64_t column = start + panel * PANEL, count = least(PANEL, p.columns - column);
      const Block to{scratch.data + (panel * room + at / Packed::PER_WORD) * PANEL, PANEL};
      if (p.right_by_depth) Packed::turned(p.right.from(column, 0), count, p.depth, to);
      else Packed::down_columns(p.right.from(at, column), count, least(RUN, p.depth - at), to);
    });
    each_task(threads, blocks * groups, 1, [&](int64_t thread, int64_t number) {
      const int64_t group = number % groups, row = number / groups * height;
      const int64_t first = panels * group / groups * PANEL;
      const int64_t end = least(columns, panels * (group + 1) / groups * PANEL);
      const Task task{row, least(height, p.rows - row), start + first, end - first,
                      scratch.data + first * room};
      float* memory = scratch.data + slab * room + thread * own;
      if (end > first) (p.left_by_depth ? multiply<PAIRS, true> : multiply<PAIRS, false>)(p, task, memory);
    });
  }
  return OK;
}

// With `narrow`, the factors may be rounded to bf16.
extern "C" Status product(int64_t threads, Product p, int64_t narrow) {
  return narrow ? large_product<FAST_PAIRS>(threads, p) : large_product<false>(threads, p);
}

// Torch's libraries are Intel's, and hard to beat on its processors. On AMD's they are not.
extern "C" int product_is_faster() {
#ifdef HAS_PAIRS
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}
