// Runs the CUDA kernels of adamw.cu on a CPU: a block at a time, with a real thread for each lane.
#include <omp.h>

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() _Pragma("omp barrier")

static thread_local struct {
  unsigned x;
} threadIdx, blockIdx;

#include "adamw.cu"

template <class Kernel>
static void run(long long blocks, int threads, Kernel kernel) {
#pragma omp parallel num_threads(threads)
  for (long long block = 0; block < blocks; block++) {
    threadIdx.x = omp_get_thread_num(), blockIdx.x = block;
    kernel();
    __syncthreads();
  }
}

extern "C" void run_gradient_squares(int blocks, int threads, const Slot* slots, long long count,
                                     float* sums) {
  run(blocks, threads, [=] { gradient_squares(slots, count, sums); });
}

extern "C" void run_adamw_step(int blocks, int threads, const Slot* slots, long long count,
                               double factor, double share) {
  run(blocks, threads, [=] { adamw_step(slots, count, factor, share); });
}
