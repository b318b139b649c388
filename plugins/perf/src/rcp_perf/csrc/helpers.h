// Threads for a busy machine. OpenMP waits for each of its threads to get a core, even when no
// work is left. Here, an offer that nobody has taken up by then is withdrawn.
#pragma once

#ifdef __linux__
#include <pthread.h>
#include <semaphore.h>

#include <atomic>

static struct Helpers {
  sem_t offered, finished;
  std::atomic_flag in_use = ATOMIC_FLAG_INIT;
  void (*function)(void*);
  void* data;
  unsigned count = 0;

  Helpers() { sem_init(&offered, 0, 0), sem_init(&finished, 0, 0); }
} helpers;

static void* help(void*) {
  for (;;) {
    if (sem_wait(&helpers.offered)) continue;  // A signal came.
    helpers.function(helpers.data);
    sem_post(&helpers.finished);
  }
}

// Calls `function(data)` here, and on up to `threads - 1` others. False if another caller has them.
static bool with_helpers(void (*function)(void*), void* data, unsigned threads) {
  if (helpers.in_use.test_and_set()) return false;
  for (pthread_t made; helpers.count < threads - 1 && !pthread_create(&made, nullptr, help, nullptr);) helpers.count++;
  helpers.function = function, helpers.data = data;
  for (unsigned offer = 1; offer < threads; offer++) sem_post(&helpers.offered);
  function(data);
  unsigned taken = threads - 1;
  while (!sem_trywait(&helpers.offered)) taken--;
  while (taken) taken -= !sem_wait(&helpers.finished);
  helpers.in_use.clear();
  return true;
}
#else
static bool with_helpers(void (*)(void*), void*, unsigned) { return false; }
#endif
