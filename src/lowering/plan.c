#include "lowering/plan.h"

#include <string.h>

#include "lowering/args.h"
#include "lowering/argument.h"
#include "lowering/composite.h"

static View copy_view(Arena *arena, View view) {
  view.sizes = arena_copy(arena, view.sizes, (size_t)view.rank * sizeof(int64_t));
  view.strides = arena_copy(arena, view.strides, (size_t)view.rank * sizeof(int64_t));
  return view;
}

static Argument *copy_arguments(Plan *plan, const Call *call, const Backing *backings, int count, const Arg *args) {
  Arena *arena = &plan->arena;
  Argument *copies = ARENA_ARRAY(arena, Argument, count);
  for (int i = 0; i < count; i++) {
    const Arg *arg = &args[i];
    Argument *copy = &copies[i];
    *copy = (Argument){arg->kind, arg->count, .dtype = arg->dtype};
    switch (arg->kind) {
      case ARG_TENSOR:
        copy->index = arg->index;
        copy->view = copy_view(arena, call->tensors[arg->index].view);
        copy->base = copy_view(arena, backings[arg->index].geometry->view);
        copy->base_hash = backings[arg->index].geometry->hash;
        copy->is_written = backings[arg->index].is_written && view_numel(&copy->view) > 0;
        break;
      case ARG_NUMBER:
        copy->index = arg->index;
        copy->number_dtype = call->numbers[arg->index].dtype;
        break;
      case ARG_INTS: copy->ints = arena_copy(arena, arg->ints, (size_t)arg->count * sizeof(int64_t)); break;
      case ARG_STRING:
        copy->string = memcpy(arena_alloc(arena, (size_t)arg->count + 1), arg->string, (size_t)arg->count);
        break;
      case ARG_LIST: copy->items = copy_arguments(plan, call, backings, arg->count, arg->items); break;
      default: break;
    }
  }
  return copies;
}

static const Argument *first_tensor(int count, const Argument *arguments) {
  for (int i = 0; i < count; i++) {
    if (arguments[i].kind == ARG_TENSOR) return &arguments[i];
    if (arguments[i].kind == ARG_LIST && arguments[i].count)
      return first_tensor(arguments[i].count, arguments[i].items);
  }
  return NULL;
}

// The op's results, then its side effects.
static Vals run_lowering(Builder *b, Args *args) {
  const Plan *plan = args->plan;
  const OpDef *op = plan->op;
  builder_enter_op(b, plan->name, plan->precision);
  const Argument *first = first_tensor(plan->argument_count, plan->arguments);
  if (first && !op_is_pointwise(op) && !check_dtype(b, first->view.dtype, op->dtypes)) return NO_VALS;

  Lowering lower = op->lower ? op->lower : lower_formula;
  builder_set_offloading(b, plan->offloads);
  Vals returned = val_items(b, plan->is_measuring ? op->measure(b, args) : lower(b, args));
  builder_set_offloading(b, false);
  Val *all = SCRATCH(b, Val, returned.count + args->effects.count);
  for (int i = 0; i < returned.count; i++) all[i] = returned.items[i];
  for (int i = 0; i < args->effects.count; i++) all[returned.count + i] = args->effects.items[i].value;
  return (Vals){returned.count + args->effects.count, all};
}

static void finish_run(Args *args) {
  VECTOR_FREE(args->layouts);
  VECTOR_FREE(args->effects);
}

static Geometry *geometry_of(const Args *args, Val result) {
  int64_t sizes[MAX_RANK], strides[MAX_RANK];
  View view = {val_dtype(result), val_rank(result), sizes, strides};
  for (int d = 0; d < view.rank; d++) sizes[d] = size_example(val_size(args->b, result, d));
  bool is_row_major = args->plan->op->flags & CONTIGUOUS;
  if (op_is_pointwise(args->plan->op) && !is_row_major)
    pointwise_strides(args->plan, view.rank, sizes, strides);
  else
    strides_for_order(view.rank, sizes, NULL, strides);
  for (int i = 0; i < args->layouts.count && !is_row_major; i++)
    if (args->layouts.items[i].result == result) view.strides = args->layouts.items[i].strides;
  return geometry_create(&view);
}

static void describe_results(const Args *args, Vals results) {
  Plan *plan = args->plan;
  plan->result_count = results.count;
  plan->returned_count = results.count - args->effects.count;
  plan->results = ARENA_ARRAY(&plan->arena, PlanResult, results.count);
  for (int i = 0; i < results.count; i++) {
    Val result = results.items[i];
    PlanResult *described = &plan->results[i];
    described->target = i < plan->returned_count ? -1 : args->effects.items[i - plan->returned_count].target;
    described->is_integer = result && val_as_integer(result);
    if (described->is_integer)
      described->integer = size_example(val_as_integer(result));
    else if (result)
      described->geometry = geometry_of(args, result);
  }
}

typedef struct {
  Hasher structure;
  VECTOR(int) inputs;
  VECTOR(Slot) slots;
} KeyParts;

static void add_sizes(KeyParts *parts, int count, const int64_t *sizes) {
  for (int i = 0; i < count; i++) VECTOR_PUSH(parts->slots, (Slot){sizes[i]});
}

static void add_tensor(KeyParts *parts, Argument *tensor) {
  hash_ints(&parts->structure, (int64_t[]){tensor->view.dtype, tensor->view.rank}, 2);
  if (tensor->usage & USED_AS_SIZE) add_sizes(parts, tensor->view.rank, tensor->view.sizes);
  if (!(tensor->usage & USED_AS_VALUE)) return;
  chain_hash_structure(&tensor->chain, &parts->structure);
  for (int i = 0; i < tensor->chain.slot_count; i++) VECTOR_PUSH(parts->slots, tensor->chain.slots[i]);
  tensor->input = parts->inputs.count;
  if (tensor->is_written) VECTOR_PUSH(parts->inputs, tensor->index);
}

static void add_arguments(KeyParts *parts, int count, Argument *arguments) {
  Hasher *hash = &parts->structure;
  hash_int(hash, count);
  for (Argument *argument = arguments; argument < arguments + count; argument++) {
    hash_ints(hash, (int64_t[]){argument->kind, argument->usage}, 2);
    argument->first_slot = parts->slots.count;
    switch (argument->kind) {
      case ARG_TENSOR: add_tensor(parts, argument); break;
      case ARG_NUMBER: hash_ints(hash, (int64_t[]){argument->index, argument->dtype, argument->number_dtype}, 3); break;
      case ARG_INTS:
        hash_int(hash, argument->count);
        if (argument->usage & USED_AS_VALUE) hash_ints(hash, argument->ints, argument->count);
        if (argument->usage == USED_AS_SIZE) add_sizes(parts, argument->count, argument->ints);
        if (argument->usage == USED_AS_VARYING) VECTOR_PUSH(parts->slots, (Slot){argument->ints[0], .is_index = true});
        for (int i = 0; argument->usage == USED_AS_COUNTS && i < argument->count; i++)
          VECTOR_PUSH(parts->slots, (Slot){argument->ints[i], .is_offset = true});
        break;
      case ARG_DTYPE: hash_int(hash, argument->dtype); break;
      case ARG_STRING: hash_string(hash, argument->string); break;
      case ARG_LIST: add_arguments(parts, argument->count, argument->items); break;
      case ARG_NONE: break;
    }
  }
}

static void hash_tests(const Plan *plan, Hasher *hash) {
  for (int i = 0; i < plan->tests.count; i++) {
    const NumberTest *test = &plan->tests.items[i];
    hash_ints(hash, (int64_t[]){test->kind, test->number, test->dtype, test->outcome, test->operand.integer}, 5);
    hash_bytes(hash, (double[]){test->operand.real, test->operand.imag}, 2 * sizeof(double));
  }
}

static void make_key(Plan *plan) {
  KeyParts parts = {0};
  hash_string(&parts.structure, plan->op->name);
  int64_t precision = plan->uses_precision ? (int64_t)plan->precision : -1;
  hash_ints(&parts.structure, (int64_t[]){plan->is_measuring, precision, plan->default_dtype, plan->number_count}, 4);
  hash_int(&parts.structure, plan->offloads);
  add_arguments(&parts, plan->argument_count, plan->arguments);
  add_arguments(&parts, plan->measured != NULL, plan->measured);
  hash_tests(plan, &parts.structure);
  for (int i = 0; i < plan->result_count; i++) {
    const Geometry *geometry = plan->results[i].geometry;
    hash_int(&parts.structure, geometry ? geometry->view.dtype | geometry->view.rank << 8 : DTYPE_NONE);
  }

  plan->structure = hash_finish(&parts.structure);
  plan->input_count = parts.inputs.count;
  plan->inputs = arena_copy(&plan->arena, parts.inputs.items, (size_t)parts.inputs.count * sizeof(int));
  plan->slot_count = parts.slots.count;
  plan->slots = arena_copy(&plan->arena, parts.slots.items, (size_t)parts.slots.count * sizeof(Slot));
  Hasher dimensions = {0};
  for (int i = 0; i < plan->slot_count; i++) hash_int(&dimensions, plan->slots[i].value);
  plan->dimensions = hash_finish(&dimensions);
  VECTOR_FREE(parts.inputs);
  VECTOR_FREE(parts.slots);
}

Error *plan_create(const Call *call, const Backing *backings, Target target, Plan **out) {
  Plan *plan = mem_zeroed(sizeof *plan);
  *plan = (Plan){.references = 1,
                 .op = call->op,
                 .op_count = 1,
                 .number_count = call->number_count,
                 .argument_count = call->arg_count,
                 .precision = call->precision,
                 .default_dtype = call->default_dtype,
                 .is_measuring = call->is_measuring,
                 .offloads = call->offloads};
  size_t name_length = strcspn(call->op->name, ".");
  plan->name = memcpy(arena_alloc(&plan->arena, name_length + 1), call->op->name, name_length);
  plan->arguments = copy_arguments(plan, call, backings, call->arg_count, call->args);
  if (call->measured)
    plan->measured = copy_arguments(plan, call, backings, 1, &(Arg){ARG_INTS, 1, .ints = call->measured});

  Builder *b = builder_create(target);
  Args args = {b, plan, .is_planning = true, {.numbers = call->numbers}};
  Vals results = run_lowering(b, &args);
  Error *error = builder_take_error(b);
  if (error) {
    plan_release(plan);
    plan = NULL;
  } else {
    describe_results(&args, results);
    plan->uses_precision = builder_used_precision(b);
    plan->device_count = builder_summary(b).device_count;
    plan->has_checks = builder_summary(b).check_count > 0;
    make_key(plan);
  }
  finish_run(&args);
  builder_destroy(b);
  *out = plan;
  return error;
}

Plan *plan_retain(Plan *plan) {
  plan->references++;
  return plan;
}

void plan_release(Plan *plan) {
  if (--plan->references) return;
  for (int i = 0; i < plan->result_count; i++) geometry_release(plan->results[i].geometry);
  if (plan->composite) composite_destroy(plan->composite);
  VECTOR_FREE(plan->tests);
  arena_destroy(&plan->arena);
  free(plan);
}

static bool agrees_with(Builder *b, Val result, const View *planned) {
  if (!result || val_dtype(result) != planned->dtype || val_rank(result) != planned->rank) return false;
  for (int d = 0; d < planned->rank; d++)
    if (size_example(val_size(b, result, d)) != planned->sizes[d]) return false;
  return true;
}

Vals plan_lower(Builder *b, Plan *plan, Invocation invocation) {
  Args args = {b, plan, .with = invocation};
  Vals results = plan->composite ? composite_lower(b, plan->composite, invocation) : run_lowering(b, &args);
  finish_run(&args);
  Val *tensors = SCRATCH(b, Val, plan->result_count);
  for (int i = 0; i < plan->result_count; i++) {
    const Geometry *planned = plan->results[i].geometry;
    if (!planned) continue;
    bool agrees = i < results.count && agrees_with(b, results.items[i], &planned->view);
    tensors[i] =
        agrees ? v_rounded(b, results.items[i]) : builder_fail(b, ERR_INTERNAL, "result %d differs from its plan", i);
  }
  return (Vals){plan->result_count, tensors};
}
