// Work shared among torch's own threads. The compiler needs no OpenMP, which Apple's lacks, and no
// second pool of threads competes with torch's for the cores while those spin.
#pragma once

#include <atomic>

#include "helpers.h"
#include "simd.h"

// `GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes all have.
typedef void Parallel(void (*function)(void*), void* data, unsigned threads, unsigned flags);
static Parallel* parallel = nullptr;

// Not zero while other programs want the cores.
static const volatile int* crowded = nullptr;

extern "C" void use_threads(Parallel* function, const int* flag) { parallel = function, crowded = flag; }

// Under this many elements, waking the other threads costs more than they save.
constexpr int64_t THREADED_ELEMENTS = 1 << 14;

// Calls `body(thread, task)` for each task. Whichever thread is free takes the next `run` of them.
template <class Body>
void each_task(int64_t threads, int64_t tasks, int64_t run, const Body& body) {
  std::atomic<int64_t> started{0}, taken{0};
  auto work = [&] {
    const Body own = body;  // What a private copy has captured can stay in registers.
    const int64_t thread = started++, all = tasks, step = run;
    for (int64_t first; (first = taken.fetch_add(step)) < all;)
      for (int64_t task = first; task < least(first + step, all); task++) own(thread, task);
  };
  if (!parallel || threads < 2 || tasks <= run) return work();
  const auto function = [](void* data) { (*(decltype(work)*)data)(); };
  if (!*crowded || !with_helpers(function, &work, threads)) parallel(function, &work, threads, 0);
}

template <class Body>
INLINE void each_row_by_thread(int64_t threads, int64_t rows, int64_t width, Body body) {
  if (rows * width <= THREADED_ELEMENTS) threads = 1;
  each_task(threads, rows, (rows + threads - 1) / threads, body);
}

template <class Body>
INLINE void each_row(int64_t threads, int64_t rows, int64_t width, Body body) {
  each_row_by_thread(threads, rows, width, [body](int64_t, int64_t row) { body(row); });
}

// Calls `body(part, row)`, with each part's rows in order on one thread. Sums over rows are kept
// by part, so they do not depend on the number of threads.
template <class Body>
INLINE void each_row_by_part(int64_t threads, int64_t parts, int64_t rows, int64_t width, Body body) {
  each_row(threads, parts, rows * width / parts, [=](int64_t part) {
    for (int64_t row = rows * part / parts; row < rows * (part + 1) / parts; row++) body(part, row);
  });
}
