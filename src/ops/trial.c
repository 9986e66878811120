#include "ops/trial.h"

#include <pthread.h>
#include <string.h>

#include "base/memory.h"
#include "base/warning.h"

typedef enum { UNSETTLED, PASSED, FAILED } Verdict;

struct Trial {
  char *name;
  Comparison compare;
  void *variant;
  _Atomic Verdict verdict;
  atomic_bool has_warned;
  Trial *next;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Trial *trials;

bool trial_passed(Builder *b, const Args *args, const char *name, Comparison compare, const void *variant,
                  size_t bytes) {
  if (!builder_target(b)->tries_kernels) return true;
  pthread_mutex_lock(&mutex);
  Trial *trial = trials;
  while (trial && strcmp(trial->name, name) != 0) trial = trial->next;
  if (!trial)
    trial = trials =
        mem_copy(&(Trial){mem_copy_string(name), compare, mem_copy(variant, bytes), .next = trials}, sizeof *trial);
  pthread_mutex_unlock(&mutex);
  Verdict verdict = trial->verdict;
  if (verdict == UNSETTLED && args_are_planning(args)) builder_fail(b, ERR_UNTRIED, "%s has not been tried", name);
  return verdict == PASSED;
}

Trial *trial_find_unsettled(void) {
  pthread_mutex_lock(&mutex);
  Trial *trial = trials;
  while (trial && trial->verdict != UNSETTLED) trial = trial->next;
  pthread_mutex_unlock(&mutex);
  return trial;
}

Error *trial_print(const Trial *trial, Target target, Text *stablehlo) {
  Builder *b = builder_create(target);
  Val agrees = trial->compare(b, trial->variant);
  Error *error = builder_take_error(b);
  if (!error) builder_print(b, "kernel_trial", VALS(agrees), stablehlo);
  builder_destroy(b);
  return error;
}

void trial_settle(Trial *trial, const char *failure) {
  if (failure)
    warn_once(&trial->has_warned,
              "the Mosaic kernel for %s failed its first check, so the portable form takes its place, which may be "
              "slower. Please report this: %s",
              trial->name, failure);
  trial->verdict = failure ? FAILED : PASSED;
}
