#include "cache/build.h"

#include "base/clock.h"
#include "cache/disk.h"
#include "cache/remote.h"
#include "pjrt/program.h"
#include "pjrt/workers.h"

static atomic_bool interrupted;

void builds_interrupt(void) {
  interrupted = true;
  workers_suspend();
}

void builds_resume(void) {
  workers_resume();
  interrupted = false;
}

static Error *load(const Text *entry, EntryId id, LoadedProgram **out) {
  size_t count;
  const char *payload = entry_payload(entry, id, &count);
  if (!payload) return error_create(ERR_RUNTIME, "it is damaged");
  return loaded_program_deserialize(payload, count, out);
}

static bool load_from_disk(EntryId id, Build *build) {
  Text entry = {0};
  if (disk_read(id, &entry)) disk_warn(error_prefix(load(&entry, id, &build->program), "%s", entry_name(id).text));
  text_destroy(&entry);
  if (!build->program) return false;
  build->source = SOURCE_DISK;
  remote_offer(id);
  return true;
}

static bool load_from_remote(EntryId id, Build *build) {
  Text entry = {0};
  if (remote_fetch(id, &interrupted, &entry))
    remote_warn(error_prefix(load(&entry, id, &build->program), "%s", entry_name(id).text));
  if (build->program) {
    build->source = SOURCE_REMOTE;
    disk_write(id, &entry);
  }
  text_destroy(&entry);
  return build->program != NULL;
}

static void save(EntryId id, LoadedProgram *program) {
  Text entry = {0};
  entry_begin(&entry);
  Error *error = loaded_program_serialize(program, &entry);
  entry_seal(&entry, id);
  if (!error && disk_write(id, &entry)) remote_upload(id);
  disk_warn(error_prefix(error, "cannot serialize a program"));
  text_destroy(&entry);
}

static Error *compile(const Text *stablehlo, const CompileOptions *options, Build *build) {
  if (interrupted) return error_create(ERR_RUNTIME, "not compiled: the process is exiting");
  double start = clock_seconds();
  Error *error = loaded_program_compile(stablehlo, options, &build->program);
  build->compile_seconds = clock_seconds() - start;
  build->source = SOURCE_COMPILER;
  return error;
}

static Error *find_or_compile(const Text *stablehlo, const CompileOptions *options, Build *build) {
  if (!disk_is_on()) return compile(stablehlo, options, build);
  EntryId id = {ENTRY_PROGRAM, loaded_program_key(stablehlo, options)};
  // A hit takes no claim, so that the processes of a warm job do not queue behind each other.
  if (load_from_disk(id, build)) return NULL;

  Error *error = NULL;
  disk_claim(id, &interrupted);
  if (!load_from_disk(id, build) && !load_from_remote(id, build)) {
    error = compile(stablehlo, options, build);
    if (!error) save(id, build->program);
  }
  disk_unclaim(id);
  return error;
}

static bool was_accepted(EntryId id) {
  Text entry = {0};
  bool accepted = disk_read(id, &entry) && entry_payload(&entry, id, &(size_t){0});
  text_destroy(&entry);
  return accepted;
}

static void remember_acceptance(EntryId id) {
  Text entry = {0};
  entry_begin(&entry);
  entry_seal(&entry, id);
  disk_write(id, &entry);
  text_destroy(&entry);
}

static Error *check(const Text *stablehlo, const CompileOptions *options, const CheckSettings *checks,
                    const OfflineTarget *target, Build *build) {
  EntryId id = {ENTRY_ACCEPTANCE, check_key(checks, target, stablehlo, options)};
  disk_claim(id, &interrupted);
  bool known = was_accepted(id);
  Error *refusal = known ? NULL : check_compile(checks, target, stablehlo, options);
  if (known) {
    build->check_hits++;
  } else if (!refusal) {
    build->checks++;
    remember_acceptance(id);
  }
  disk_unclaim(id);
  return refusal;
}

Error *build_program(const Text *stablehlo, const CompileOptions *options, const CheckSettings *checks, Build *build) {
  TRY(find_or_compile(stablehlo, options, build));
  for (int i = 0; i < checks->target_count; i++) TRY(check(stablehlo, options, checks, checks->targets[i], build));
  return NULL;
}
