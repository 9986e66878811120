// block.h: plans wired together, as a program or the body of a loop is. Nothing here is thread-safe.
#pragma once

#include "ops/plan.h"

// An operand names a result by its place among the results of all the plans, or else input i as -1 - i.
// All zeros is an empty block. It does not own its plans.
typedef struct {
  VECTOR(Plan *) plans;
  VECTOR(int) operands;         // each plan's inputs, in turn
  VECTOR(Number) numbers;       // likewise
  VECTOR(int) outputs;          // as operands
  VECTOR(int) sites;            // one for each plan, or none; see builder_swap_site
  VECTOR(const char *) labels;  // for the plans up to the last that has one; see hlo/label.h
  int input_count, result_count;
} Block;

void block_clear(Block *block);
void block_destroy(Block *block);
// The copy holds a reference to each plan, until block_release.
Block block_retain_copy(const Block *block);
void block_release(Block *block);

// Covers all but the sizes, and the numbers that are not literals.
void block_hash_structure(const Block *block, Fingerprint *hash);
// Of one of its plans, or NULL.
const char *block_label(const Block *block, int plan);
int block_op_count(const Block *block);
// That its collectives span; 0 if it has none.
int block_device_count(const Block *block);
int block_slot_count(const Block *block);
// How many of its numbers are not literals.
int block_variable_count(const Block *block);
// Appends a line for each op, those within composite plans too.
void block_describe(const Block *block, Text *text);

// The invocation has each plan's slots in turn, and a source for each number that is not a literal. Its numbers are
// not used. Returns the outputs.
Vals block_lower(Builder *b, const Block *block, Invocation invocation);
