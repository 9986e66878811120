#include "cache/build.h"

#include "base/clock.h"
#include "pjrt/program.h"

Error *build_program(const Text *stablehlo, const CompileOptions *options, const CheckSettings *checks, Build *build) {
  double start = clock_seconds();
  TRY(loaded_program_compile(stablehlo, options, &build->program));
  build->compile_seconds = clock_seconds() - start;
  for (int i = 0; i < checks->target_count; i++) {
    TRY(check_compile(checks, checks->targets[i], stablehlo, options));
    build->checks++;
  }
  return NULL;
}
