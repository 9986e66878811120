#include "graph/shapes/size_history.h"

enum { STABLE_STEPS = 32, STABLE_USES = 1024 };

SizePolicy *size_policy_create(void) { return mem_zeroed(sizeof(SizePolicy)); }

static void free_vectors(ProgramHistory *history) {
  VECTOR_FREE(history->last);
  VECTOR_FREE(history->older);
  VECTOR_FREE(history->made);
  VECTOR_FREE(history->varies);
  VECTOR_FREE(history->leaders);
  VECTOR_FREE(history->dims);
}

static void destroy_program_history(void *history) {
  free_vectors(history);
  free(history);
}

void history_forget_uploads(SizePolicy *policy) {
  map_destroy(&policy->uploads, free);
  map_destroy(&policy->upload_paddings, free);
}

void size_policy_forget(SizePolicy *policy) {
  map_destroy(&policy->programs, destroy_program_history);
  history_forget_uploads(policy);
  budget_forget(policy);
  policy->growing_until = policy->latest_upload.size = 0;
}

void size_policy_destroy(SizePolicy *policy) {
  size_policy_forget(policy);
  free_vectors(&policy->shared);
  VECTOR_FREE(policy->numbers);
  VECTOR_FREE(policy->buckets);
  VECTOR_FREE(policy->no_unsteady_dims);
  free(policy);
}

void history_limit_programs(SizePolicy *policy) {
  if (policy->programs.count >= MOST_REMEMBERED) map_destroy(&policy->programs, destroy_program_history);
}

ProgramHistory *history_of_program(SizePolicy *policy, Fingerprint key) {
  ProgramHistory *history = map_get(&policy->programs, key);
  if (!history) map_put(&policy->programs, key, history = mem_zeroed(sizeof *history));
  return history;
}

void size_policy_note_step(SizePolicy *policy) { policy->step++; }

void size_policy_note_op(SizePolicy *policy, int64_t result_bytes) {
  policy->ops++;
  policy->result_bytes += result_bytes;
}
int64_t size_policy_step(const SizePolicy *policy) { return policy->step; }

void size_policy_note_freed(SizePolicy *policy, Origin origin) { policy->freed[origin]++; }

Origin history_origin_of(Fingerprint source) { return (Origin)(1 + source.low % UINT8_MAX); }

bool history_looks_transient(const SizePolicy *policy, Origin origin, int64_t *freed, int distinct_sizes, DType dtype) {
  bool some_were_freed = policy->freed[origin] != *freed;
  *freed = policy->freed[origin];
  // Token ids, positions and masks are never weights.
  return some_were_freed || dtype == DTYPE_I64 || dtype == DTYPE_BOOL || distinct_sizes >= MANY_SIZES;
}

bool history_is_stable(const SizePolicy *policy, RecentSizes *recent, Fingerprint sizes, int patience) {
  int at = 0;
  while (at < STABLE_SIZES && !fingerprint_equal(recent->recent[at], sizes)) at++;
  if (at == STABLE_SIZES) {
    recent->recent[recent->next] = sizes;
    recent->next = (recent->next + 1) % STABLE_SIZES;
    recent->uses = recent->steps = 0;
    recent->last_step = policy->step;
    recent->new_sizes++;
    recent->takes_turns = false;
  } else if ((at + 1) % STABLE_SIZES != recent->next) {
    recent->takes_turns = true;
  }
  // Lengths that are drawn from a few more than are remembered will take turns for a while by chance.
  if (recent->takes_turns && recent->new_sizes > STABLE_SIZES + 1) patience *= 8;
  recent->uses++;
  // Only the steps with a use count. Otherwise the layers of a deep model, at a length that each generate() passes
  // through once, would be mistaken for so many steps.
  recent->steps += recent->last_step != policy->step;
  recent->last_step = policy->step;
  return recent->steps >= (int64_t)patience * STABLE_STEPS || recent->uses >= (int64_t)patience * STABLE_USES;
}
