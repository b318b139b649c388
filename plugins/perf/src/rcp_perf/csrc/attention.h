// Attention between packed sequences. One thread takes one head of one sequence, a block of queries
// at a time. The backward pass computes the softmax again, so nothing but the inputs is stored.
#pragma once

#include "dropout.h"
#include "product.h"

constexpr int64_t QUERY_BLOCK = 32;

// A row of `query`, `key` or `value` holds all heads of one token.
struct Attention {
  int64_t sequences, heads, width, longest_keys, causal;
  const int32_t *query_offsets, *key_offsets;
  Matrix query, key, value;
  Dropout drop;
};

// Moves one head's rows between the packed tensors and fp32 blocks padded to whole vectors.
struct Head {
  int64_t column, width;

  void gather(Matrix from, int64_t start, int64_t rows, Block to, float scale = 1) const {
    for (int64_t i = 0; i < rows; i++)
      along(width, EACH(c, n) { store(to[i] + c, from.get(start + i, column + c, n) * scale); });
  }

  void scatter(Block from, int64_t rows, Matrix to, int64_t start, float scale = 1) const {
    for (int64_t i = 0; i < rows; i++)
      along(width, EACH(c, n) { to.put(start + i, column + c, n, load(from[i] + c) * scale); });
  }

  void transpose(Block from, int64_t rows, Block to) const {
    for (int64_t i = 0; i < rows; i += LANES)
      for (int64_t c = 0; c < width; c++) {
        Floats v;
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++) v[lane] = from[i + lane][c];
        store(to[c] + i, v);
      }
  }
};

// Turns the first `visible` scores into their softmax, and the rest up to `keys` into zeros.
INLINE void softmax(float* scores, int64_t visible, int64_t keys) {
  Floats peaks = splat(-INF), sum{};
  along(visible, EACH(c, n) { peaks = larger(peaks, first(load(scores + c), n, -INF)); });
  float peak = largest(peaks);
  along(visible, EACH(c, n) {
    Floats e = exp_negative(first(load(scores + c) - peak, n, -INF));
    store(scores + c, e);
    sum += e;
  });
  float scale = 1 / total(sum);
  for (int64_t c = 0; c < keys; c += LANES)
    store(scores + c, c < visible ? load(scores + c) * scale : Floats{});
}

struct Workspace {
  Block k, v, k_turned, v_turned, grad_k, grad_v, q, grad_out, result, p, grad_p;
  int64_t floats = 0;

  // With a null `memory`, this only counts the floats.
  Workspace(const Attention& a, float* memory) {
    int64_t keys = round_up(a.longest_keys, LANES), width = round_up(a.width, LANES);
    // With a power of two as their stride, the rows of a block would all fall in one cache set.
    int64_t long_stride = keys | LANES;
    auto take = [&](int64_t rows, int64_t stride) {
      Block block{memory ? memory + floats : nullptr, stride};
      floats += rows * stride;
      return block;
    };
    k = take(keys, width), v = take(keys, width);
    grad_k = take(keys, width), grad_v = take(keys, width);
    k_turned = take(width, long_stride), v_turned = take(width, long_stride);
    q = take(QUERY_BLOCK, width), grad_out = take(QUERY_BLOCK, width);
    result = take(QUERY_BLOCK, width);
    p = take(QUERY_BLOCK, long_stride), grad_p = take(QUERY_BLOCK, long_stride);
  }
};

template <class Body>
INLINE Status each_head(int64_t threads, const Attention& a, Body body) {
  // Dealing out small runs of tasks evens out the threads' work when lengths are sorted.
  const int64_t tasks = a.sequences * a.heads, run = 1 + tasks / (16 * threads);
  bool failed = false;
#pragma omp parallel num_threads(threads) reduction(| : failed)
  {
    Scratch scratch(Workspace(a, nullptr).floats);
    Workspace w(a, scratch.data);
    failed = !scratch.data;
    // The margins of the blocks are computed on too, and stray subnormals there would be slow.
    if (!failed) memset(scratch.data, 0, 4 * w.floats);
#pragma omp for schedule(static, run)
    for (int64_t task = 0; task < tasks; task++)
      if (!failed) body(w, task / a.heads, task % a.heads);
  }
  return failed ? OUT_OF_MEMORY : OK;
}

extern "C" Status attention_forward(int64_t threads, Attention a, Matrix out) {
  const float scale = 1 / __builtin_sqrtf(a.width);
  return each_head(threads, a, [=](const Workspace& w, int64_t sequence, int64_t h) {
    const int64_t start = a.query_offsets[sequence], queries = a.query_offsets[sequence + 1] - start;
    const int64_t key_start = a.key_offsets[sequence], keys = a.key_offsets[sequence + 1] - key_start;
    const Head head{h * a.width, a.width};
    head.gather(a.key, key_start, keys, w.k);
    head.gather(a.value, key_start, keys, w.v);
    head.transpose(w.k, keys, w.k_turned);
    for (int64_t done = 0; done < queries; done += QUERY_BLOCK) {
      int64_t rows = least(QUERY_BLOCK, queries - done);
      int64_t seen = a.causal ? least(keys, done + rows) : keys;
      head.gather(a.query, start + done, rows, w.q, scale);
      product(w.q.left(), w.k_turned, w.p, rows, seen, a.width);
      for (int64_t i = 0; i < rows; i++) {
        float* p = w.p[i];
        softmax(p, a.causal ? least(seen, done + i + 1) : seen, seen);
        if (!a.drop.seed) continue;
        RowMask mask(a.drop, (start + done + i) * a.heads + h);
        for (int64_t c = 0; c < seen; c += LANES) store(p + c, mask.apply(load(p + c), c));
      }
      product(w.p.left(), w.v, w.result, rows, a.width, seen);
      head.scatter(w.result, rows, out, start + done);
    }
  });
}

extern "C" Status attention_backward(int64_t threads, Attention a, Matrix grad_out,
                                     Matrix grad_query, Matrix grad_key, Matrix grad_value) {
  const float scale = 1 / __builtin_sqrtf(a.width);
  return each_head(threads, a, [=](const Workspace& w, int64_t sequence, int64_t h) {
    const int64_t start = a.query_offsets[sequence], queries = a.query_offsets[sequence + 1] - start;
    const int64_t key_start = a.key_offsets[sequence], keys = a.key_offsets[sequence + 1] - key_start;
    const Head head{h * a.width, a.width};
    head.gather(a.key, key_start, keys, w.k);
    head.gather(a.value, key_start, keys, w.v);
    head.transpose(w.k, keys, w.k_turned);
    head.transpose(w.v, keys, w.v_turned);
    memset(w.grad_k.data, 0, 4 * round_up(keys, TILE_ROWS) * w.grad_k.stride);
    memset(w.grad_v.data, 0, 4 * round_up(keys, TILE_ROWS) * w.grad_v.stride);
    for (int64_t done = 0; done < queries; done += QUERY_BLOCK) {
      int64_t rows = least(QUERY_BLOCK, queries - done);
      int64_t seen = a.causal ? least(keys, done + rows) : keys;
      head.gather(a.query, start + done, rows, w.q, scale);
      head.gather(grad_out, start + done, rows, w.grad_out);
      product(w.q.left(), w.k_turned, w.p, rows, seen, a.width);
      product(w.grad_out.left(), w.v_turned, w.grad_p, rows, seen, a.width);
      for (int64_t i = 0; i < rows; i++) {
        float *p = w.p[i], *grad = w.grad_p[i];
        softmax(p, a.causal ? least(seen, done + i + 1) : seen, seen);
        RowMask mask(a.drop, (start + done + i) * a.heads + h);
        Floats sum{};
        along(seen, EACH(c, n) {
          Floats weighted = first(mask.apply(load(p + c), c) * load(grad + c), n);
          store(grad + c, weighted);
          sum += weighted;
        });
        float mean = total(sum);
        // `grad` becomes the scores' gradient, and `p` the weights that the forward pass used.
        for (int64_t c = 0; c < seen; c += LANES) {
          store(grad + c, load(grad + c) - load(p + c) * mean);
          store(p + c, mask.apply(load(p + c), c));
        }
      }
      product(w.p.transposed(), w.grad_out, w.grad_v, seen, a.width, rows, true);
      product(w.grad_p.transposed(), w.q, w.grad_k, seen, a.width, rows, true);
      product(w.grad_p.left(), w.k, w.result, rows, a.width, seen);
      head.scatter(w.result, rows, grad_query, start + done, scale);
    }
    head.scatter(w.grad_k, keys, grad_key, key_start);
    head.scatter(w.grad_v, keys, grad_value, key_start);
  });
}
