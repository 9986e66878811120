// build.h: getting one program from the nearest tier that has it, or from the compiler. Blocks. Thread-safe.
#pragma once

#include "cache/executable.h"
#include "pjrt/check.h"

typedef struct {
  LoadedProgram *program;  // NULL if it could not be had
  ExecutableSource source;
  double compile_seconds;  // in the runtime's compiler alone
  int checks, check_hits;
} Build;

// Also has the program checked for each target. The caller destroys build->program, even after an error.
MUST_USE Error *build_program(const Text *stablehlo, const CompileOptions *options, const CheckSettings *checks,
                              Build *build);

// Between these two calls, a build that would wait for another process fails instead.
void builds_interrupt(void);
void builds_resume(void);
