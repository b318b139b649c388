// The optimizer's two passes on a GPU. Each block takes one chunk.
#include "adamw.h"

constexpr int THREADS = 256;

// One sum for each chunk, in a fixed order: atomic additions would make runs differ.
extern "C" __global__ void __launch_bounds__(THREADS)
    gradient_squares(const Slot* slots, long long count, float* sums) {
  __shared__ float lanes[THREADS];
  const int lane = threadIdx.x;
  lanes[lane] = sum_of_squares(locate(slots, count, blockIdx.x), lane, THREADS);
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane < half) lanes[lane] += lanes[lane + half];
  }
  if (lane == 0) sums[blockIdx.x] = lanes[0];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    adamw_step(const Slot* slots, long long count, double factor, double share) {
  update(locate(slots, count, blockIdx.x), factor, share, threadIdx.x, THREADS);
}
