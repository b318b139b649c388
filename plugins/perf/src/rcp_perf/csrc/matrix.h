// Tensors as the kernels see them, and how their rows are shared among threads.
#pragma once

#include <cstdlib>

#include "simd.h"

// Rows of adjacent fp32 or bf16 elements, read and written as fp32. The type is a run-time flag:
// its branch is always predicted, and a template would be compiled for every mixture of types.
struct Matrix {
  void* data;  // null for an absent tensor
  int64_t stride;
  int64_t is_bf16;

  explicit operator bool() const { return data; }

  INLINE Matrix from(int64_t row, int64_t column) const {
    return {(char*)data + (row * stride + column) * (is_bf16 ? 2 : 4), stride, is_bf16};
  }

  INLINE Floats get(int64_t row, int64_t column, int n) const {
    int64_t at = row * stride + column;
    if (!is_bf16) return load((float*)data + at, n);
    return from_bf16(load_bytes<Halves>((uint16_t*)data + at, 2 * n));
  }

  INLINE void put(int64_t row, int64_t column, int n, Floats v) const {
    int64_t at = row * stride + column;
    if (!is_bf16) return store((float*)data + at, v, n);
    store_bytes((uint16_t*)data + at, to_bf16(v), 2 * n);
  }

  INLINE void add(int64_t row, int64_t column, int n, Floats v) const {
    put(row, column, n, get(row, column, n) + v);
  }
};

// Under this many elements, waking the other threads costs more than they save.
constexpr int64_t THREADED_ELEMENTS = 1 << 14;

template <class Body>
INLINE void each_row(int64_t threads, int64_t rows, int64_t width, Body body) {
#pragma omp parallel for num_threads(threads) firstprivate(body) if (rows * width > THREADED_ELEMENTS)
  for (int64_t row = 0; row < rows; row++) body(row);
}

// Calls `body(part, row)`, with each part's rows in order on one thread. Sums over rows are kept
// by part, so they do not depend on the number of threads.
template <class Body>
INLINE void each_row_by_part(int64_t threads, int64_t parts, int64_t rows, int64_t width, Body body) {
#pragma omp parallel for num_threads(threads) firstprivate(body) if (rows * width > THREADED_ELEMENTS)
  for (int64_t part = 0; part < parts; part++)
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) body(part, row);
}

// Working memory. `data` is null if there is none to be had.
struct Scratch {
  float* data;
  explicit Scratch(int64_t floats) : data((float*)aligned_alloc(64, round_up(4 * floats, 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
};

enum Status { OK, OUT_OF_MEMORY };
