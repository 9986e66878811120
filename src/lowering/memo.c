#include "lowering/memo.h"

#include <string.h>

#include "lowering/argument.h"

enum { GENERATION_KEYS = 8192, PLANS_PER_KEY = 8 };

static void release_list(void *first) {
  for (Plan *plan = first, *next; plan; plan = next) {
    next = plan->next;
    plan_release(plan);
  }
}

static void forget_sequence(PlanMemo *memo) { memset((void *)memo->sequence, 0, sizeof memo->sequence); }

void plan_memo_clear(PlanMemo *memo) {
  forget_sequence(memo);
  map_destroy(&memo->young, release_list);
  map_destroy(&memo->old, release_list);
}

static void hash_args(const Call *call, const Backing *backings, int count, const Arg *args, Hasher *key) {
  for (const Arg *arg = args; arg < args + count; arg++) {
    int64_t detail = 0;
    if (arg->kind == ARG_NUMBER) detail = call->numbers[arg->index].dtype;
    if (arg->kind == ARG_TENSOR) detail = backings[arg->index].is_written;
    hash_int(key, arg->kind | arg->dtype << 4 | detail << 12 | (int64_t)arg->count << 20);
    switch (arg->kind) {
      case ARG_TENSOR:
        view_hash(&call->tensors[arg->index].view, key);
        hash_fingerprint(key, backings[arg->index].geometry->hash);
        break;
      case ARG_INTS: hash_ints(key, arg->ints, arg->count); break;
      case ARG_STRING: hash_bytes(key, arg->string, (size_t)arg->count); break;
      case ARG_LIST: hash_args(call, backings, arg->count, arg->items, key); break;
      default: break;
    }
  }
}

static Fingerprint key_of(const Call *call, const Backing *backings) {
  Hasher key = {0};
  hash_word(&key, (uintptr_t)call->op);
  hash_int(&key, call->precision | call->default_dtype << 4 | call->is_measuring << 12 | call->offloads << 13 |
                     call->arg_count << 16);
  hash_args(call, backings, call->arg_count, call->args, &key);
  if (call->measured) hash_int(&key, *call->measured);
  return hash_finish(&key);
}

static bool tests_hold(const Plan *plan, const Number *numbers) {
  for (int i = 0; i < plan->tests.count; i++)
    if (number_test_run(&plan->tests.items[i], numbers) != plan->tests.items[i].outcome) return false;
  return true;
}

static void remember(PlanMemo *memo, Fingerprint key, Plan *list) {
  if (memo->young.count >= GENERATION_KEYS && !map_get(&memo->young, key)) {
    forget_sequence(memo);
    map_destroy(&memo->old, release_list);
    memo->old = memo->young;
    memo->young = (Map){0};
  }
  map_put(&memo->young, key, list);
}

static Error *look_up(PlanMemo *memo, const Call *call, const Backing *backings, Target target, Plan **out) {
  Fingerprint key = key_of(call, backings);
  Plan *list = map_get(&memo->young, key);
  if (!list) {
    list = map_get(&memo->old, key);
    map_remove(&memo->old, key);
    if (list) remember(memo, key, list);
  }
  for (*out = list; *out; *out = (*out)->next)
    if (tests_hold(*out, call->numbers)) return NULL;

  TRY(plan_create(call, backings, target, out));
  (*out)->next = list;
  remember(memo, key, *out);
  Plan *last = *out;
  for (int kept = 1; last->next && kept < PLANS_PER_KEY; kept++) last = last->next;
  if (last->next) forget_sequence(memo);
  release_list(last->next);
  last->next = NULL;
  return NULL;
}

static bool same_ints(const int64_t *x, const int64_t *y, int count) {
  for (int i = 0; i < count; i++)
    if (x[i] != y[i]) return false;
  return true;
}

static bool same_view(const View *x, const View *y) {
  return x->dtype == y->dtype && x->rank == y->rank && x->offset == y->offset && x->is_conj == y->is_conj &&
         x->is_neg == y->is_neg && same_ints(x->sizes, y->sizes, x->rank) && same_ints(x->strides, y->strides, x->rank);
}

// This compares all that hash_args hashes.
static bool same_args(const Call *call, const Backing *backings, int count, const Arg *args, const Argument *planned) {
  for (const Arg *arg = args; arg < args + count; arg++, planned++) {
    bool same = arg->kind == planned->kind && arg->dtype == planned->dtype && arg->count == planned->count;
    switch (same ? arg->kind : ARG_NONE) {
      case ARG_TENSOR:
        same = backings[arg->index].is_written == planned->is_written &&
               fingerprint_equal(backings[arg->index].geometry->hash, planned->base_hash) &&
               same_view(&call->tensors[arg->index].view, &planned->view);
        break;
      case ARG_NUMBER: same = call->numbers[arg->index].dtype == planned->number_dtype; break;
      case ARG_INTS: same = same_ints(arg->ints, planned->ints, arg->count); break;
      case ARG_STRING: same = memcmp(arg->string, planned->string, (size_t)arg->count) == 0; break;
      case ARG_LIST: same = same_args(call, backings, arg->count, arg->items, planned->items); break;
      default: break;
    }
    if (!same) return false;
  }
  return true;
}

static bool is_plan_of(const Plan *plan, const Call *call, const Backing *backings) {
  return plan && plan->op == call->op && plan->precision == call->precision &&
         plan->default_dtype == call->default_dtype && plan->offloads == call->offloads &&
         plan->is_measuring == call->is_measuring && !call->measured && !plan->measured &&
         plan->argument_count == call->arg_count &&
         same_args(call, backings, call->arg_count, call->args, plan->arguments) && tests_hold(plan, call->numbers);
}

Error *plan_memo_get(PlanMemo *memo, const Call *call, const Backing *backings, Target target, Plan **out) {
  *out = memo->sequence[memo->expected];
  if (!is_plan_of(*out, call, backings)) {
    TRY(look_up(memo, call, backings, target, out));
    memo->expected = (*out)->last_use;
  }
  memo->expected = (memo->expected + 1) % MEMO_SEQUENCE_LENGTH;
  memo->sequence[(*out)->last_use = memo->next] = *out;
  memo->next = (memo->next + 1) % MEMO_SEQUENCE_LENGTH;
  return NULL;
}
