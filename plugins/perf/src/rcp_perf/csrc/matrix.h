// Tensors as the kernels see them.
#pragma once

#include <cstdlib>

#include "threads.h"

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

// Working memory. `data` is null if there is none to be had.
struct Scratch {
  float* data;
  explicit Scratch(int64_t floats) : data((float*)aligned_alloc(64, round_up(4 * floats, 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
};

enum Status { OK, OUT_OF_MEMORY };
