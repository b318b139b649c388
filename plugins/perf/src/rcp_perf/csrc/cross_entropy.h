// Turns a chunk of logits into its losses and, in place, their gradient.
#pragma once

#include "matrix.h"

// `targets` and `nll` are [rows, k], and the targets are in range. `suppressed` is -1 for none.
// `losses` gets each row's smoothed loss, summed over its targets.
extern "C" Status cross_entropy(int64_t threads, int64_t rows, int64_t width, int64_t k,
                                Matrix logits, Matrix bias, const int64_t* targets,
                                double smoothing, int64_t suppressed, int64_t with_gradient,
                                float* nll, float* losses) {
  const int64_t ids = width - (suppressed >= 0), padded = round_up(width, LANES);
  const float uniform = k * smoothing / ids, on_target = 1 - smoothing;
  // The row stays in fp32, and in this core's cache, between the passes.
  Scratch scratch(threads * padded);
  float* const memory = scratch.data;
  if (!memory) return OUT_OF_MEMORY;
  each_row_by_thread(threads, rows, width, [=](int64_t thread, int64_t row) {
    float* const z = memory + thread * padded;
    const int64_t* wanted = targets + row * k;
    Floats peaks = splat(-INF), sum{}, exps{};
    along(width, EACH(c, n) {
      Floats v = logits.get(row, c, n);
      if (bias) v += bias.get(0, c, n);
      Floats counted = v;
      if (uint64_t(suppressed - c) < LANES) {
        Ints here = lane_numbers() == int32_t(suppressed - c);
        counted = here ? Floats{} : v;
        v = here ? splat(-INF) : v;
      }
      v = first(v, n, -INF);
      store(z + c, v);
      peaks = larger(peaks, v);
      sum += counted;
    });
    float peak = largest(peaks);
    for (int64_t j = 0; j < k; j++) nll[row * k + j] = peak - z[wanted[j]];
    for (int64_t c = 0; c < padded; c += LANES) {
      Floats e = exp_negative(load(z + c) - peak);
      store(z + c, e);
      exps += e;
    }
    float mass = total(exps), log_mass = __builtin_logf(mass), loss = 0;
    for (int64_t j = 0; j < k; j++) loss += on_target * (nll[row * k + j] += log_mass);
    if (smoothing) loss += float(k * smoothing) * (peak + log_mass - total(sum) / ids);
    losses[row] = loss;
    if (!with_gradient) return;

    float scale = k / mass;
    for (int64_t j = 0; j < k; j++) z[wanted[j]] -= on_target / scale;
    along(width, EACH(c, n) { logits.put(row, c, n, load(z + c) * scale - uniform); });
    if (suppressed >= 0) logits.put(row, suppressed, 1, Floats{});
  });
  return OK;
}
