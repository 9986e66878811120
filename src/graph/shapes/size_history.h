// size_history.h: what the size policy remembers. Only the files of this folder use it.
#pragma once

#include "base/map.h"
#include "base/memory.h"
#include "graph/shapes/size_policy.h"

enum {
  // A few sizes that take turns are as stable as one.
  STABLE_SIZES = 4,
  // A model has fewer widths than this, so more sizes mean a batch.
  MANY_SIZES = 8,
  // A table that reaches this size is emptied.
  MOST_REMEMBERED = 16384,
};

typedef VECTOR(int64_t) Sizes;

// Tells when sizes that varied have stopped changing. It starts as all zeros.
typedef struct {
  Fingerprint recent[STABLE_SIZES];
  int next;
  int64_t uses, steps, last_step;  // since the last size that was new
  int64_t new_sizes;
  bool takes_turns;  // an older one has come back since then
} RecentSizes;

// How closely an extent fits its size.
typedef enum {
  FIT_WIDE,     // the wide bucket
  FIT_LONGEST,  // the close bucket of the longest recent size, which costs what that size does and needs few programs
  FIT_CLOSE,    // the size's own close bucket
} Fit;

// The sizes that one dimension of an upload or a program has had. It starts as all zeros.
typedef struct {
  int64_t size, extent;  // the latest
  int64_t longest, longest_since;
  int short_sizes;  // how many in a row were well below the longest, the most of which is longest_since
  int links;        // how many in a row were a sum on the one before
} DimHistory;

// What is remembered of a structure or of a family; see ProgramObservation.
typedef struct {
  Sizes last;           // the inputs' dimensions and then the slots, as last observed
  Sizes older;          // for a structure of a few ops, the same for its latest observations, oldest first
  Sizes made;           // for a structure, the dimensions of its latest results
  VECTOR(bool) varies;  // for a family, which slots vary; for a structure, which input dimensions grow
  VECTOR(int) leaders;  // empty until a compiled graph's sizes have changed
  int observations;
  int64_t freed;  // see history_looks_transient
  RecentSizes recent;
  VECTOR(DimHistory) dims;
  Fit fit;
  bool varies_twice;
} ProgramHistory;

struct SizePolicy {
  int64_t step, ops, result_bytes;
  bool has_own_buckets;
  Sizes buckets;
  int64_t growing_until;  // the step until which a sequence counts as growing
  struct {
    int64_t size, extent;
  } latest_upload;

  // See budget.c.
  int64_t excess, padded_data;  // of the padded tensors that are alive
  Fit held_fit;
  int64_t held_fit_until, held_fit_data;
  int64_t paused_until, pause, short_of_memory_until;

  int64_t freed[UINT8_MAX + 1];  // how many tensors of each origin have been freed
  Map uploads;                   // from a dtype and a rank to their UploadHistory
  Map upload_paddings;           // from a shape to its ShapePadding
  Map programs;                  // to a ProgramHistory

  // The observation in hand, in the order of ProgramHistory's `last`, and the answer to it.
  Sizes numbers;
  int dim_count;
  ProgramHistory shared;
  VECTOR(bool) no_unsteady_dims;
  VaryingSizes answer;
};

static inline int64_t round_up(int64_t size, int64_t multiple) { return (size + multiple - 1) / multiple * multiple; }

Origin history_origin_of(Fingerprint source);
// Whether the new tensors of an origin look like batches. The caller keeps *freed from one call to the next.
bool history_looks_transient(const SizePolicy *policy, Origin origin, int64_t *freed, int distinct_sizes, DType dtype);
// Adds one use of the sizes. `patience` multiplies the time that they take to count as stable.
bool history_is_stable(const SizePolicy *policy, RecentSizes *recent, Fingerprint sizes, int patience);

// Adds a size, unless it is the latest again.
void history_note_size(DimHistory *dim, int64_t size);
// The extent for the dimension's latest size, or 0. The user's buckets, a growing sequence and the memory that is held
// all overrule the fit that its cost calls for.
int64_t history_extent(const SizePolicy *policy, const DimHistory *dim, Fit fit, bool varies_twice);
// The cost from which a wide bucket is too dear for one op.
int64_t history_dear_cost(bool varies_twice);

// The loosest fit that the memory allows.
Fit budget_fit(const SizePolicy *policy);
bool budget_allows(const SizePolicy *policy, int64_t added_excess);
void budget_forget(SizePolicy *policy);

// The result stays valid until the next history_limit_programs.
ProgramHistory *history_of_program(SizePolicy *policy, Fingerprint key);
void history_limit_programs(SizePolicy *policy);
void history_forget_uploads(SizePolicy *policy);
