// Rotary embedding. Its backward pass is the turn by the opposite angle.
#pragma once

#include "matrix.h"

// A row of `x` holds all heads of one token, each `2 * half` wide.
extern "C" Status rotary(int64_t threads, int64_t rows, int64_t heads, int64_t half, Matrix x,
                         Matrix cos, Matrix sin, double direction, Matrix out) {
  each_row(threads, rows, heads * 2 * half, [=](int64_t row) {
    along(half, EACH(c, n) {
      Floats cosine = cos.get(row, c, n), sine = sin.get(row, c, n) * float(direction);
      for (int64_t at = c; at < heads * 2 * half; at += 2 * half) {
        Floats a = x.get(row, at, n), b = x.get(row, at + half, n);
        out.put(row, at, n, a * cosine - b * sine);
        out.put(row, at + half, n, b * cosine + a * sine);
      }
    });
  });
  return OK;
}
