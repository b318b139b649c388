// Layer norm and RMS norm (which has no `bias` and no mean), after an optional residual add.
#pragma once

#include "dropout.h"

// `moments` is [rows, 2]: the mean, and the reciprocal of the standard deviation.
extern "C" Status norm_forward(int64_t threads, int64_t rows, int64_t width, Matrix branch,
                               Matrix stream, Matrix weight, Matrix bias, double eps, Dropout drop,
                               Matrix out, Matrix summed, float* moments) {
  each_row(threads, rows, width, [=](int64_t row) {
    if (branch) {
      RowMask mask(drop, row);
      along(width, EACH(c, n) {
        summed.put(row, c, n, stream.get(row, c, n) + mask.apply(branch.get(row, c, n), c));
      });
    }
    const Matrix x = branch ? summed : stream;
    Floats sum{}, squares{};
    if (bias) along(width, EACH(c, n) { sum += x.get(row, c, n); });
    float mean = total(sum) / width;
    along(width, EACH(c, n) {
      Floats centred = first(x.get(row, c, n) - mean, n);
      squares += centred * centred;
    });
    float scale = 1 / __builtin_sqrtf(total(squares) / width + float(eps));
    along(width, EACH(c, n) {
      Floats y = (x.get(row, c, n) - mean) * scale * weight.get(0, c, n);
      out.put(row, c, n, bias ? y + bias.get(0, c, n) : y);
    });
    moments[2 * row] = mean;
    moments[2 * row + 1] = scale;
  });
  return OK;
}

// `weight_parts` and `bias_parts` are [parts, width], and start at zero.
extern "C" Status norm_backward(int64_t threads, int64_t rows, int64_t width, int64_t parts,
                                Matrix grad_out, Matrix grad_summed, Matrix x, Matrix weight,
                                const float* moments, Dropout drop, Matrix grad_branch,
                                Matrix grad_stream, Matrix weight_parts, Matrix bias_parts) {
  each_row_by_part(threads, parts, rows, width, [=](int64_t part, int64_t row) {
    float mean = moments[2 * row], scale = moments[2 * row + 1];
    Floats sum{}, product{};
    along(width, EACH(c, n) {
      Floats grad = grad_out.get(row, c, n), unit = (x.get(row, c, n) - mean) * scale;
      weight_parts.add(part, c, n, grad * unit);
      if (bias_parts) bias_parts.add(part, c, n, grad);
      grad *= weight.get(0, c, n);
      sum += grad;
      product += grad * unit;
    });
    float shift = bias_parts ? total(sum) / width : 0, slope = total(product) / width;
    RowMask mask(drop, row);
    along(width, EACH(c, n) {
      Floats unit = (x.get(row, c, n) - mean) * scale;
      Floats grad = (grad_out.get(row, c, n) * weight.get(0, c, n) - shift - unit * slope) * scale;
      if (grad_summed) grad += grad_summed.get(row, c, n);
      grad_stream.put(row, c, n, grad);
      if (grad_branch) grad_branch.put(row, c, n, mask.apply(grad, c));
    });
  });
  return OK;
}
