#include "base/fault.h"

#include <stdatomic.h>

static _Atomic int64_t countdowns[FAULT_KIND_COUNT];

bool fault_arm(FaultKind kind, int64_t nth) { return atomic_exchange(&countdowns[kind], nth) > 0; }

bool fault_is_due(FaultKind kind) {
  return atomic_load_explicit(&countdowns[kind], memory_order_relaxed) > 0 &&
         atomic_fetch_sub(&countdowns[kind], 1) == 1;
}
