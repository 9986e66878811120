#include "graph/compile/program_cache.h"

#include "base/mappings.h"
#include "cache/build.h"
#include "graph/compile/describe.h"
#include "graph/compile/observe.h"
#include "graph/compile/target.h"

enum { MOST_PROGRAMS = 4096, TEXT_BYTES_BETWEEN_COUNTS = 256 << 10 };

struct ProgramCache {
  Map programs;  // to the first of a list of variants
  Program *oldest, *newest;
  size_t uncounted_bytes;
  IntVector symbols, sizes;  // of the launch in hand
};

ProgramCache *program_cache_create(void) { return mem_zeroed(sizeof(ProgramCache)); }

static void unlink_by_age(ProgramCache *cache, Program *program) {
  *(program->older ? &program->older->newer : &cache->oldest) = program->newer;
  *(program->newer ? &program->newer->older : &cache->newest) = program->older;
}

static void link_as_newest(ProgramCache *cache, Program *program) {
  program->older = cache->newest;
  program->newer = NULL;
  *(cache->newest ? &cache->newest->newer : &cache->oldest) = program;
  cache->newest = program;
}

static void evict(Device *device, Program *program) {
  ProgramCache *cache = device->programs;
  Program *first = map_get(&cache->programs, program->key), **link = &first;
  while (*link != program) link = &(*link)->next_variant;
  *link = program->next_variant;
  if (first)
    map_put(&cache->programs, program->key, first);
  else
    map_remove(&cache->programs, program->key);
  unlink_by_age(cache, program);
  device->stats.held_programs--;
  program_release(program);
}

static void evict_down_to(Device *device, int64_t count) {
  while (device->stats.held_programs > count) evict(device, device->programs->oldest);
}

void program_cache_clear(Device *device) { evict_down_to(device, 0); }

void program_cache_destroy(Device *device) {
  program_cache_clear(device);
  map_destroy(&device->programs->programs, NULL);
  VECTOR_FREE(device->programs->symbols);
  VECTOR_FREE(device->programs->sizes);
  free(device->programs);
}

static void insert(Device *device, Program *program, Fingerprint key) {
  ProgramCache *cache = device->programs;
  evict_down_to(device, MOST_PROGRAMS - 1);
  program->key = key;
  program->next_variant = map_get(&cache->programs, key);
  map_put(&cache->programs, key, program);
  link_as_newest(cache, program);
  device->stats.held_programs++;
}

// The host's compiler maps memory for each kernel of a program, and aborts the process when the kernel refuses it more.
static void make_room_for(Device *device, const Text *stablehlo) {
  device->programs->uncounted_bytes += stablehlo->length;
  if (device->programs->uncounted_bytes < TEXT_BYTES_BETWEEN_COUNTS) return;
  device->programs->uncounted_bytes = 0;
  if (mappings_share_used() >= 0.5) evict_down_to(device, device->stats.held_programs * 3 / 4);
}

// This also computes the launch's sizes.
static bool guards_hold(ProgramCache *cache, const Program *program) {
  if (!program->formulas) return true;
  while (cache->sizes.count < size_formulas_count(program->formulas)) VECTOR_PUSH(cache->sizes, 0);
  return size_formulas_evaluate(program->formulas, cache->symbols.items, cache->sizes.items);
}

static BoundProgram bind(const ProgramCache *cache, Program *program) {
  return (BoundProgram){program, program->formulas ? cache->sizes.items : NULL};
}

static bool serves(Device *device, Program *program) {
  if (!guards_hold(device->programs, program)) return false;
  BoundProgram bound = bind(device->programs, program);
  return bound_suits_policy(&bound, device->size_policy);
}

static Program *look_up(Device *device, Fingerprint key) {
  ProgramCache *cache = device->programs;
  Program *program = map_get(&cache->programs, key);
  while (program && program->formulas && !serves(device, program)) program = program->next_variant;
  if (!program) return NULL;
  if (program_has_failed(program)) {
    evict(device, program);
    return NULL;
  }
  unlink_by_age(cache, program);
  link_as_newest(cache, program);
  return program;
}

// Each covers more of the sizes than the one before; see PaddedShape's fingerprints.
typedef enum { KEY_FAMILY, KEY_PHYSICAL, KEY_EXACT } KeyKind;

// Groups with the same members may have other siblings, so a program that mixes groups is for those very ones.
static void hash_mixed_groups(const Block *block, Hasher *key) {
  int64_t first = 0;
  for (const Number *number = block->numbers.items; number < block->numbers.items + block->numbers.count; number++) {
    if (number->role != NUMBER_GROUP) continue;
    if (!first) first = number->integer;
    if (number->integer != first) hash_ints(key, (int64_t[]){first, number->integer}, 2);
  }
}

static Fingerprint key_of(const Subgraph *subgraph, const CompileOptions *options, KeyKind kind) {
  Hasher key = {0};
  hash_fingerprint(&key, subgraph->structure);
  hash_word(&key, (uintptr_t)options + kind);
  if (subgraph->device_count) hash_mixed_groups(&subgraph->block, &key);
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const PaddedShape *shape = subgraph->inputs.items[i]->shape;
    hash_fingerprint(&key, kind == KEY_FAMILY ? shape->pattern : kind == KEY_PHYSICAL ? shape->physical : shape->exact);
  }
  for (int i = 0; kind == KEY_EXACT && i < subgraph->block.plans.count; i++)
    if (subgraph->block.plans.items[i]->slot_count) hash_fingerprint(&key, subgraph->block.plans.items[i]->dimensions);
  return hash_finish(&key);
}

// The program's guards must have been evaluated last.
static PaddingVerdict judge(Device *device, const Subgraph *subgraph, Program *program, bool is_new) {
  if (!program->formulas || program->collectives.count) return PADDING_IS_AFFORDABLE;
  BoundProgram bound = bind(device->programs, program);
  CostObservation cost = {program->family, .added_excess = bound_added_excess(&bound, subgraph)};
  if (is_new) {
    cost.padded_cost = program->padded_cost;
    cost.wasted_bytes = program->wasted_bytes;
    cost.cubes_a_size = program->cubes_a_size;
    for (int i = 0; i < subgraph->inputs.count; i++)
      cost.varies_twice |= padded_shape_varies_twice(subgraph->inputs.items[i]->shape);
    for (int i = 0; i < program->output_count; i++)
      cost.varies_twice |= padded_shape_varies_twice(program->output_shapes[i]);
  }
  return size_policy_judge_cost(device->size_policy, &cost);
}

// What one rank's policy has seen must not shape a program that all ranks share.
static SizePolicy *policy_for(const Device *device, const Subgraph *subgraph) {
  return subgraph->device_count ? NULL : device->size_policy;
}

// The cost of a program's padding is known only once it has been lowered, so that may be done again with closer
// buckets. A lowering that cannot serve padded sizes, or only at great cost, is redone for fixed ones.
static Error *lower(Device *device, const Subgraph *subgraph, const VaryingSizes **varying, Fingerprint family,
                    Program **out, Text *stablehlo) {
  for (;;) {
    Error *error = program_lower(subgraph, *varying, policy_for(device, subgraph), family, device->settings.target, out,
                                 stablehlo);
    if (!*varying) return error;
    PaddingVerdict verdict = PADDING_MUST_GO;
    if (error) {
      device->stats.padding_faults++;
      error_destroy(error);
    } else {
      if (!guards_hold(device->programs, *out)) return NULL;
      do verdict = judge(device, subgraph, *out, true);
      while (verdict == PADDING_MUST_SHRINK && serves(device, *out));
      if (verdict == PADDING_IS_AFFORDABLE) return NULL;
      program_release(*out);
    }
    text_destroy(stablehlo);
    if (verdict == PADDING_MUST_GO) *varying = NULL;
  }
}

static Error *lower_for_checks(const Device *device, const Subgraph *subgraph, const VaryingSizes *varying,
                               Fingerprint family, CheckedPrograms *checked) {
  const CheckSettings *checks = checked->settings;
  if (checks->target_count) checked->by_target = mem_zeroed((size_t)checks->target_count * sizeof(Text));
  for (int i = 0; i < checks->target_count; i++) {
    const OfflineTarget *chip = checks->jobs[i].target;
    Target target = target_of_chip(device->settings.target, chip);
    Program *program;
    Error *error = program_lower(subgraph, varying, policy_for(device, subgraph), family, target, &program,
                                 &checked->by_target[i]);
    TRY(error_prefix(error, "for %s", chip->name));
    program_release(program);
  }
  return NULL;
}

static void report(const Subgraph *subgraph, const ProgramRequest *request, const Program *program, bool is_stable,
                   const Text *stablehlo) {
  ProgramDescription description = subgraph_describe(subgraph);
  description.options = compile_options_fingerprint(request->options);
  description.sizes = program->formulas ? SIZES_VARYING : is_stable ? SIZES_STABLE : SIZES_FIXED;
  description.is_shared = program->collectives.count > 0;
  events_add((Event){EVENT_PROGRAM, cut_reason_name(request->reason), block_op_count(&subgraph->block), program->number,
                     .description = description,
                     .stablehlo = events_are_verbose() ? mem_copy_string(stablehlo->data) : NULL});
}

// The ranks must agree on the options too.
static const CompileOptions *settle_options(const Subgraph *subgraph, const CompileOptions *options, Program *program) {
  if (subgraph_compiled_graph(subgraph)) options = compile_options_for_compiled_graph(options);
  options = compile_options_across(options, subgraph->device_count);
  Fingerprint both[] = {program->collectives.fingerprint, compile_options_fingerprint(options)};
  program->collectives.fingerprint = fingerprint_of_bytes(both, sizeof both);
  return options;
}

static Error *create(Device *device, const Subgraph *subgraph, const ProgramRequest *request, bool is_stable,
                     Program **out) {
  ProgramObservation observation = {.family = key_of(subgraph, request->options, KEY_FAMILY),
                                    .is_stable = is_stable,
                                    .must_be_unpadded = request->must_be_unpadded};
  Origin origin;
  const VaryingSizes *varying = subgraph_varying_sizes(device, subgraph, observation, &origin);
  Text stablehlo = {0};
  TRY(lower(device, subgraph, &varying, observation.family, out, &stablehlo));
  Program *program = *out;
  program->number = ++device->stats.programs;
  program->origin = origin;
  report(subgraph, request, program, is_stable, &stablehlo);
  make_room_for(device, &stablehlo);
  const CompileOptions *options = settle_options(subgraph, request->options, program);
  CheckedPrograms checked = {check_settings()};
  Error *refusal =
      program->depends_on_target ? lower_for_checks(device, subgraph, varying, program->family, &checked) : NULL;
  if (refusal) {
    checked_programs_destroy(&checked);
    text_destroy(&stablehlo);
    program_release(program);
    return refusal;
  }
  program->is_bypassable = (request->is_step || (!varying && !is_stable)) && request->can_bypass &&
                           request->can_bypass(subgraph) && !build_is_on_disk(&stablehlo, options);
  program_compile(program, (CompileRequest){stablehlo, checked, options,
                                            program->is_bypassable ? PRIORITY_BACKGROUND : PRIORITY_AWAITED,
                                            subgraph_open_span(subgraph, SPAN_COMPILE, program->number)});
  insert(device, program, key_of(subgraph, request->options, program->formulas ? KEY_PHYSICAL : KEY_EXACT));
  if (guards_hold(device->programs, program)) return NULL;
  evict(device, program);
  return error_create(ERR_INTERNAL, "a program's guards refuse the sizes that it was lowered for");
}

static bool has_stable_sizes(Device *device, const Subgraph *subgraph, const Program *program, Fingerprint sizes) {
  // All ranks must go on to the same program, whatever each has seen.
  if (program->collectives.count) return false;
  LaunchObservation observation = {program->family, sizes};
  for (int i = 0; i < subgraph->inputs.count; i++)
    observation.has_padded_input |= subgraph->inputs.items[i]->shape->is_padded;
  for (int i = 0; i < program->output_count; i++) observation.has_padded_output |= program->output_shapes[i]->is_padded;
  return size_policy_is_stable(device->size_policy, &observation);
}

// Changes the request if the launch cannot afford any padding.
static Program *look_up_padded(Device *device, const Subgraph *subgraph, ProgramRequest *request) {
  Fingerprint key = key_of(subgraph, request->options, KEY_PHYSICAL);
  for (;;) {
    Program *program = look_up(device, key);
    PaddingVerdict verdict = program ? judge(device, subgraph, program, false) : PADDING_IS_AFFORDABLE;
    if (verdict == PADDING_IS_AFFORDABLE) return program;
    if (verdict == PADDING_MUST_SHRINK) continue;
    request->must_be_unpadded = true;
    return NULL;
  }
}

Error *program_cache_get(Device *device, const Subgraph *subgraph, const ProgramRequest *request, BoundProgram *out) {
  Fingerprint exact = key_of(subgraph, request->options, KEY_EXACT);
  Program *program = look_up(device, exact);
  if (!program) {
    subgraph_symbols(subgraph, &device->programs->symbols);
    ProgramRequest own = *request;
    own.must_be_unpadded |= size_policy_is_paused(device->size_policy) && policy_for(device, subgraph);
    if (!own.must_be_unpadded) program = look_up_padded(device, subgraph, &own);
    bool is_stable = program && has_stable_sizes(device, subgraph, program, exact);
    if (!program || is_stable) TRY(create(device, subgraph, &own, is_stable, &program));
  }
  *out = bind(device->programs, program);
  return NULL;
}
