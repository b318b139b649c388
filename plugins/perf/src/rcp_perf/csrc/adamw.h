// The optimizer's arithmetic and indexing, shared by the CUDA and the CPU build.
//
// All tensors are cut into chunks, numbered across tensors. `lanes` workers share a chunk: a block's
// threads on a GPU, and a single thread on a CPU. NVRTC has no standard headers, so none is included.
#pragma once

#ifdef __CUDACC__
#define PORTABLE __device__ __forceinline__
#define SQRT sqrtf
#define LOOP _Pragma("unroll 4")
#define SUMMING_LOOP _Pragma("unroll 8")
#else
#define PORTABLE inline
#define SQRT __builtin_sqrtf
#define LOOP _Pragma("omp simd")
#define SUMMING_LOOP _Pragma("omp simd reduction(+ : sum)")
#endif

constexpr int CHUNK = 8192;

// One parameter. `optimizer/slots.py` writes these.
struct Slot {
  float* weights;
  const float* gradient;
  float* mean;
  float* square;
  float* average;  // null without a moving average
  long long size, first_chunk;
  float kept;          // 1 - lr * weight_decay
  float step_size;     // lr / (1 - beta1^t)
  float root_scale;    // 1 / sqrt(1 - beta2^t)
  float mean_share;    // 1 - beta1
  float square_share;  // 1 - beta2
  float eps;
};

// The slot that holds `chunk`, narrowed to that chunk's elements. No slot is empty.
PORTABLE Slot locate(const Slot* slots, long long count, long long chunk) {
  long long low = 0, high = count;
  while (high - low > 1) {
    long long middle = (low + high) / 2;
    (slots[middle].first_chunk <= chunk ? low : high) = middle;
  }
  Slot slot = slots[low];
  long long start = (chunk - slot.first_chunk) * CHUNK;
  slot.weights += start, slot.gradient += start;
  if (slot.mean) slot.mean += start, slot.square += start;
  if (slot.average) slot.average += start;
  slot.size = slot.size - start < CHUNK ? slot.size - start : CHUNK;
  return slot;
}

PORTABLE float sum_of_squares(const Slot slot, int lane, int lanes) {
  const int size = slot.size;
  float sum = 0;
  SUMMING_LOOP
  for (int i = lane; i < size; i += lanes) sum += slot.gradient[i] * slot.gradient[i];
  return sum;
}

// `factor` undoes the loss scale and clips. `share` is the new weights' share of the average.
template <bool AVERAGED>
PORTABLE void update_with(const Slot slot, float factor, float share, int lane, int lanes) {
  const int size = slot.size;
  LOOP
  for (int i = lane; i < size; i += lanes) {
    // All loads come before any store, so that a GPU has them in flight together.
    float grad = slot.gradient[i] * factor, weight = slot.weights[i];
    float mean = slot.mean[i], square = slot.square[i], average = AVERAGED ? slot.average[i] : 0;
    mean += slot.mean_share * (grad - mean);
    square += slot.square_share * (grad * grad - square);
    weight = weight * slot.kept - slot.step_size * mean / (SQRT(square) * slot.root_scale + slot.eps);
    slot.mean[i] = mean, slot.square[i] = square, slot.weights[i] = weight;
    if (AVERAGED) slot.average[i] = share == 1 ? weight : average + share * (weight - average);
  }
}

PORTABLE void update(const Slot slot, float factor, float share, int lane, int lanes) {
  if (slot.average) {
    update_with<true>(slot, factor, share, lane, lanes);
  } else {
    update_with<false>(slot, factor, share, lane, lanes);
  }
}
