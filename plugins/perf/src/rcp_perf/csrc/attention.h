// Attention between packed sequences. One thread takes one key head of one sequence, a block of
// queries at a time. The backward pass computes the softmax again, so only the inputs are stored.
#pragma once

#include <initializer_list>

#include "attention_rows.h"
#include "tile.h"

constexpr int64_t QUERY_BLOCK = 32;

// A name ending in `_turned` is packed [words of the width, keys], `_rows` is [queries, words], and
// `_down` is [words of keys or queries, columns]. The others are fp32.
struct Workspace {
  Block k_turned, v_turned, k_down, v_down, grad_k, grad_v;
  Block narrow_rows, narrow_down, wide, result, p, grad_p;
  Range* ranges;
  int64_t floats = 0;

  // With a null `memory`, this only counts the floats.
  Workspace(const Attention& a, float* memory) {
    int64_t keys = round_up(a.longest_keys, GRAIN), width = round_up(a.width, LANES);
    // With a power of two as their stride, the rows of a block would all fall in one cache set.
    int64_t long_stride = keys | LANES;
    auto take = [&](int64_t rows, int64_t stride) {
      Block block{memory ? memory + floats : nullptr, stride};
      floats += rows * stride;
      return block;
    };
    k_turned = take(width, long_stride), v_turned = take(width, long_stride);
    k_down = v_down = take(keys, width);  // each pass needs one of the two
    grad_k = take(keys, width), grad_v = take(keys, width);
    narrow_rows = take(QUERY_BLOCK, width), narrow_down = take(QUERY_BLOCK, width);
    result = take(QUERY_BLOCK, width), wide = take(QUERY_BLOCK, long_stride);
    p = take(QUERY_BLOCK, long_stride), grad_p = take(QUERY_BLOCK, long_stride);
    ranges = (Range*)take(keys / GRAIN, sizeof(Range) / 4).data;
  }
};

// One key head of one sequence.
template <bool PAIRS>
struct Head {
  using Packed = Pack<PAIRS>;

  const Attention& a;
  const Workspace& w;
  const int64_t head, start, queries, key_start, keys;
  const float scale = 1 / __builtin_sqrtf(a.width);
  Sight sight{a, start, keys, w.ranges};

  Head(const Attention& a, const Workspace& w, int64_t sequence, int64_t head)
      : a(a), w(w), head(head),
        start(a.query_offsets[sequence]), queries(a.query_offsets[sequence + 1] - start),
        key_start(a.key_offsets[sequence]), keys(a.key_offsets[sequence + 1] - key_start) {}

  Matrix of_keys(Matrix all) const { return all.from(key_start, head * a.width); }

  // Calls `body(first query, rows, query head)`, with `sight` set for those queries.
  template <class Body>
  INLINE void each_block(Body body) {
    const int64_t group = a.heads / a.key_heads;
    for (int64_t done = 0; done < queries; done += QUERY_BLOCK) {
      const int64_t rows = least(QUERY_BLOCK, queries - done);
      sight.cover(done, rows);
      for (int64_t h = head * group; h < (head + 1) * group; h++) body(done, rows, h);
    }
  }

  // scores = x turned, for `x` of [rows, width].
  void against_keys(Matrix x, int64_t rows, Block turned, Block scores) const {
    Packed::along_rows(x, rows, a.width, w.narrow_rows);
    for (Range r : sight)
      small_product<PAIRS>(Left::rows(w.narrow_rows), turned.from(0, r.start),
                           scores.from(0, r.start), rows, r.size(), Packed::words(a.width), false);
  }

  // result = weights down.
  void over_keys(Block weights, int64_t rows, Block down) const {
    if (!sight.count) memset(w.result.data, 0, 4 * rows * w.result.stride);
    for (const Range& r : sight) {
      const Block left = PAIRS ? w.wide : weights.from(0, r.start);
      if (PAIRS) Packed::along_rows(weights.from(0, r.start).matrix(), rows, r.size(), left);
      small_product<PAIRS>(Left::rows(left), down.from(r.start / Packed::PER_WORD, 0), w.result,
                           rows, a.width, Packed::words(r.size()), &r != sight.begin());
    }
  }

  // sums += transposed(weights) x, for `x` of [rows, width].
  void over_queries(Block weights, int64_t rows, Matrix x, Block sums) const {
    Packed::down_columns(x, a.width, rows, w.narrow_down);
    for (Range r : sight) {
      const Block left = PAIRS ? w.wide : weights.from(0, r.start);
      if (PAIRS) Packed::down_columns(weights.from(0, r.start).matrix(), r.size(), rows, left);
      small_product<PAIRS>(Left::columns(left), w.narrow_down, sums.from(r.start, 0), r.size(),
                           a.width, Packed::words(rows), true);
    }
  }

  INLINE void write(const float* from, Matrix to, int64_t row, float factor) const {
    along(a.width, EACH(c, n) { to.put(row, c, n, load(from + c) * factor); });
  }

  void forward(Matrix out) {
    Packed::turned(of_keys(a.key), keys, a.width, w.k_turned);
    Packed::down_columns(of_keys(a.value), a.width, keys, w.v_down);
    each_block([&](int64_t done, int64_t rows, int64_t h) {
      against_keys(a.query.from(start + done, h * a.width), rows, w.k_turned, w.p);
      float shares[QUERY_BLOCK];
      for (int64_t i = 0; i < rows; i++) {
        float* p = w.p[i];
        shares[i] = sight.exponentials(done + i, p, scale);
        if (!a.drop.seed) continue;
        RowMask mask(a.drop, (start + done + i) * a.heads + h);
        sight.each(EACH_KEY(c) { store(p + c, mask.apply(load(p + c), c)); });
      }
      over_keys(w.p, rows, w.v_down);
      const Matrix to = out.from(start + done, h * a.width);
      for (int64_t i = 0; i < rows; i++) write(w.result[i], to, i, shares[i]);
    });
  }

  void backward(Matrix grad_out, Matrix grad_query, Matrix grad_key, Matrix grad_value) {
    Packed::turned(of_keys(a.key), keys, a.width, w.k_turned);
    Packed::turned(of_keys(a.value), keys, a.width, w.v_turned);
    Packed::down_columns(of_keys(a.key), a.width, keys, w.k_down);
    for (Block sums : {w.grad_k, w.grad_v}) memset(sums.data, 0, 4 * round_up(keys, 8) * sums.stride);
    each_block([&](int64_t done, int64_t rows, int64_t h) {
      const Matrix query = a.query.from(start + done, h * a.width);
      const Matrix slope = grad_out.from(start + done, h * a.width);
      against_keys(query, rows, w.k_turned, w.p);
      against_keys(slope, rows, w.v_turned, w.grad_p);
      for (int64_t i = 0; i < rows; i++) {
        float *p = w.p[i], *grad = w.grad_p[i];
        const float share = sight.exponentials(done + i, p, scale);
        RowMask mask(a.drop, (start + done + i) * a.heads + h);
        Floats sum{};
        sight.each(EACH_KEY(c) {
          Floats weighted = mask.apply(load(p + c) * share, c) * load(grad + c);
          store(grad + c, weighted);
          sum += weighted;
        });
        const float mean = total(sum);
        // `grad` becomes the scores' gradient, and `p` the weights that the forward pass used.
        sight.each(EACH_KEY(c) {
          Floats weight = load(p + c) * share;
          store(grad + c, load(grad + c) - weight * mean);
          store(p + c, mask.apply(weight, c));
        });
      }
      over_queries(w.p, rows, slope, w.grad_v);
      over_queries(w.grad_p, rows, query, w.grad_k);
      over_keys(w.grad_p, rows, w.k_down);
      const Matrix to = grad_query.from(start + done, h * a.width);
      for (int64_t i = 0; i < rows; i++) write(w.result[i], to, i, scale);
    });
    for (int64_t i = 0; i < keys; i++) {
      write(w.grad_k[i], of_keys(grad_key), i, scale);
      write(w.grad_v[i], of_keys(grad_value), i, 1);
    }
  }
};

template <class Body>
INLINE Status each_head(int64_t threads, const Attention& a, Body body) {
  // Dealing out small runs of tasks evens out the threads' work when lengths are sorted.
  const int64_t tasks = a.sequences * a.key_heads, run = 1 + tasks / (16 * threads);
  const bool narrow = a.query.is_bf16 && a.key.is_bf16 && a.value.is_bf16;
  const int64_t room = round_up(Workspace(a, nullptr).floats, 16);
  Scratch scratch(threads * room);
  if (!scratch.data) return OUT_OF_MEMORY;
  // The margins of the blocks are computed on too, and stray subnormals there would be slow.
  each_row(threads, threads, room, [&](int64_t i) { memset(scratch.data + i * room, 0, 4 * room); });
  each_task(threads, tasks, run, [&](int64_t thread, int64_t task) {
    const Workspace w(a, scratch.data + thread * room);
    const int64_t sequence = task / a.key_heads, head = task % a.key_heads;
    if (narrow) body(Head<FAST_PAIRS>(a, w, sequence, head));
    else body(Head<false>(a, w, sequence, head));
  });
  return OK;
}

extern "C" Status attention_forward(int64_t threads, Attention a, Matrix out) {
  return each_head(threads, a, [=](auto head) { head.forward(out); });
}

extern "C" Status attention_backward(int64_t threads, Attention a, Matrix grad_out,
                                     Matrix grad_query, Matrix grad_key, Matrix grad_value) {
  return each_head(threads, a,
                   [=](auto head) { head.backward(grad_out, grad_query, grad_key, grad_value); });
}
