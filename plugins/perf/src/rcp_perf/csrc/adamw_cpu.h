// The optimizer's two passes on a CPU.
#pragma once

#include "adamw.h"
#include "matrix.h"

extern "C" Status gradient_squares(int64_t threads, int64_t chunks, const Slot* slots,
                                   int64_t count, float* sums) {
  each_row(threads, chunks, CHUNK, [=](int64_t chunk) {
    sums[chunk] = sum_of_squares(locate(slots, count, chunk), 0, 1);
  });
  return OK;
}

extern "C" Status adamw_step(int64_t threads, int64_t chunks, const Slot* slots, int64_t count,
                             double factor, double share) {
  each_row(threads, chunks, CHUNK, [=](int64_t chunk) {
    update(locate(slots, count, chunk), factor, share, 0, 1);
  });
  return OK;
}
