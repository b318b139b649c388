// Bias with ReLU or GELU and dropout, and SwiGLU.
#pragma once

#include "dropout.h"

struct Normal {
  Floats cdf, density;
};

// Abramowitz and Stegun 7.1.26, whose error in the distribution function is under 1e-7.
INLINE Normal normal(Floats x) {
  Floats bell = exp_negative(x * x * -0.5f);
  Floats t = 1 / (magnitude(x) * (0.3275911f * 0.70710678f) + 1);
  Floats p = ((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
  Floats tail = (p * t + 0.254829592f) * t * bell * 0.5f;
  return {x < 0 ? tail : 1 - tail, bell * 0.39894228f};
}

INLINE Floats sigmoid(Floats x) {
  Floats small = exp_negative(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

extern "C" Status activation_forward(int64_t threads, int64_t rows, int64_t width, Matrix x,
                                     Matrix bias, int64_t gelu, Dropout drop, Matrix out) {
  each_row(threads, rows, width, [=](int64_t row) {
    RowMask mask(drop, row);
    along(width, EACH(c, n) {
      Floats z = x.get(row, c, n) + bias.get(0, c, n);
      out.put(row, c, n, mask.apply(gelu ? z * normal(z).cdf : z < 0 ? Floats{} : z, c));
    });
  });
  return OK;
}

// `saved` is the input for GELU. For ReLU it is the output, whose zeros include the dropped ones.
extern "C" Status activation_backward(int64_t threads, int64_t rows, int64_t width, int64_t parts,
                                      Matrix grad_out, Matrix saved, Matrix bias, int64_t gelu,
                                      Dropout drop, Matrix grad_x, Matrix bias_parts) {
  each_row_by_part(threads, parts, rows, width, [=](int64_t part, int64_t row) {
    RowMask mask(drop, row);
    along(width, EACH(c, n) {
      Floats grad = grad_out.get(row, c, n), z = saved.get(row, c, n);
      if (gelu) {
        z += bias.get(0, c, n);
        Normal at = normal(z);
        grad = mask.apply(grad * (at.cdf + z * at.density), c);
      } else {
        grad = z <= 0 ? Floats{} : grad * drop.scale;
      }
      grad_x.put(row, c, n, grad);
      bias_parts.add(part, c, n, grad);
    });
  });
  return OK;
}

extern "C" Status swiglu_forward(int64_t threads, int64_t rows, int64_t width, Matrix gate,
                                 Matrix up, Matrix out) {
  each_row(threads, rows, width, [=](int64_t row) {
    along(width, EACH(c, n) {
      Floats g = gate.get(row, c, n);
      out.put(row, c, n, g * sigmoid(g) * up.get(row, c, n));
    });
  });
  return OK;
}

extern "C" Status swiglu_backward(int64_t threads, int64_t rows, int64_t width, Matrix grad_out,
                                  Matrix gate, Matrix up, Matrix grad_gate, Matrix grad_up) {
  each_row(threads, rows, width, [=](int64_t row) {
    along(width, EACH(c, n) {
      Floats grad = grad_out.get(row, c, n), g = gate.get(row, c, n), s = sigmoid(g);
      grad_gate.put(row, c, n, grad * up.get(row, c, n) * s * (1 + g * (1 - s)));
      grad_up.put(row, c, n, grad * g * s);
    });
  });
  return OK;
}
