// program.h: a subgraph that has been lowered to StableHLO, and all that it takes to launch the result.
//
// A program may serve many sizes. It then has formulas, which say whether it serves the sizes of a launch, and give the
// sizes of its outputs. Scalars such as `alpha`, and the sizes that vary, reach it packed in one buffer of words.
#pragma once

#include "cache/executable.h"
#include "graph/compile/scalars.h"
#include "graph/core/subgraph.h"
#include "graph/distributed/collective_launch.h"
#include "hlo/layout.h"

// A question that was put to the size policy when a program was lowered, and its answer.
typedef struct {
  ExtentObservation observation;
  int size, source;  // their ids; the second is -1 if there is none
  int64_t extent;
} ExtentChoice;

// What a program's executable is requested with.
typedef struct {
  Text stablehlo;
  CheckedPrograms checked;
  const CompileOptions *options;
  CompilePriority priority;
  SpanId span;
} CompileRequest;

typedef struct Program {
  int references;
  int64_t number;
  // A program that mixes groups has only the request, until its first launch has found their siblings.
  Executable *executable;
  CompileRequest *request;
  char *ops;  // their names, for messages

  // NULL in a program for one set of sizes, whose shapes then need no adjusting.
  SizeFormulas *formulas;
  VECTOR(ExtentChoice) choices;
  int64_t padded_cost, wasted_bytes;  // see BuilderSummary
  bool cubes_a_size;
  int output_count;
  PaddedShape **output_shapes;
  int **output_sizes;  // for each factor of each shape, its size's id
  Binding *bindings;
  int binding_count, word_count;
  Check *checks;
  int check_count;
  ProgramCollectives collectives;
  bool depends_on_target;  // another target may get another text
  Arena arena;

  ScalarCache scalars;  // only the thread that runs the queue touches it
  int slow_starts;      // how many of its latest launches in a row have kept their thread for long

  // The program cache keeps these.
  Fingerprint key, family;  // for the second, see ProgramObservation
  struct Program *next_variant, *older, *newer;
  Origin origin;       // of its results
  bool is_bypassable;  // it compiles in the background, and its ops may run one by one meanwhile
} Program;

// Lowers the subgraph, for its present sizes alone if `varying` is NULL. The program has no executable yet.
// Without a policy, each dimension that needs an extent gets the wide bucket.
MUST_USE Error *program_lower(const Subgraph *subgraph, const VaryingSizes *varying, SizePolicy *policy,
                              Fingerprint family, Target target, Program **out, Text *stablehlo);
// Lowers the subgraph only to learn in which order it would read each of these inputs best.
void program_wanted_orders(const Subgraph *subgraph, Target target, int count, const int *inputs, WantedOrder *wanted);
// Takes the request's texts.
void program_compile(Program *program, CompileRequest request);
void program_compile_with_siblings(Program *program, const int64_t *table);
static inline bool program_is_compiling(const Program *program) {
  return program->executable && executable_state(program->executable) == EXECUTABLE_COMPILING;
}
static inline bool program_has_failed(const Program *program) {
  return program->executable && executable_state(program->executable) == EXECUTABLE_FAILED;
}
// Why it did not compile, or NULL.
MUST_USE static inline Error *program_failure(const Program *program) {
  return program->executable ? executable_failure(program->executable) : NULL;
}
// Adds the ops' names to the error of a compile or a run.
MUST_USE Error *program_blame(const Program *program, Error *error);
Program *program_retain(Program *program);
void program_release(Program *program);

// A program that is bound to the sizes of one launch.
typedef struct {
  Program *program;
  const int64_t *sizes;  // by id; NULL if the program has no formulas
} BoundProgram;

// Whether its extents are the ones that the policy would choose for these sizes.
bool bound_suits_policy(const BoundProgram *bound, SizePolicy *policy);
// What the launch would add to the excess of the live tensors; see padded_shape_excess.
int64_t bound_added_excess(const BoundProgram *bound, const Subgraph *subgraph);
// The caller releases it.
PaddedShape *bound_output_shape(const BoundProgram *bound, int output);
void bound_pack_words(const BoundProgram *bound, const Number *numbers, uint32_t *words);
