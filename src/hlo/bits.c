// bits.c: has narrow floats held and moved as unsigned integers, for a compiler that would otherwise change their bits.
//
// XLA's CPU backend widens bf16 and float8 around every instruction, even one that only moves data, and LLVM may do the
// same. On the way back a NaN loses its payload and a subnormal becomes zero. That shows only where the bits are kept
// or read. So a program takes and returns integers, and so do the instructions that move data to its results or to a
// bitcast. All others stay as they are, which lets a transpose still be folded into a product.
#include "hlo/internal.h"

typedef VECTOR(Instr *) Instrs;

static bool is_narrow(Val x) { return dtype_in(x->dtype, HALVES | FLOAT8S); }

DType printed_dtype(Val x) { return x->instr->moves_bits && is_narrow(x) ? dtype_unsigned(x->dtype) : x->dtype; }

static bool is_one_of(const Instr *instr, const char *const *names) {
  for (; *names; names++)
    if (instr_is(instr, *names)) return true;
  return false;
}

// Each element of its results is an element of an operand, unless one of its regions computes it.
static bool moves_data(const Instr *instr) {
  static const char *const names[] = {"stablehlo.broadcast_in_dim",
                                      "stablehlo.concatenate",
                                      "stablehlo.dynamic_slice",
                                      "stablehlo.dynamic_update_slice",
                                      "stablehlo.gather",
                                      "stablehlo.pad",
                                      "stablehlo.reshape",
                                      "stablehlo.reverse",
                                      "stablehlo.scatter",
                                      "stablehlo.select",
                                      "stablehlo.slice",
                                      "stablehlo.sort",
                                      "stablehlo.transpose",
                                      "stablehlo.optimization_barrier",
                                      "stablehlo.if",
                                      "stablehlo.while",
                                      NULL};
  return is_one_of(instr, names);
}

void check_packed_operands(Builder *b, const Instruction *instruction) {
  for (int i = 0; i < instruction->operands.count; i++) {
    DType dtype = instruction->operands.items[i]->dtype;
    if (!dtype_in(dtype, PACKED)) continue;
    // What a region computes is checked as it is built.
    Instr named = {instruction->name};
    if (instruction->regions[0] || moves_data(&named) || instr_is(&named, "stablehlo.bitcast_convert")) return;
    builder_fail(b, ERR_NOT_IMPLEMENTED, "not implemented for '%s'; %s", dtype_name(dtype),
                 dtype == DTYPE_C32 ? "cast the input to complex64" : "work on its bits, with .view(torch.uint8)");
  }
}

static void list_makers(Vals values, Instrs *all) {
  for (int i = 0; i < values.count; i++) {
    Instr *maker = values.items[i]->instr;
    if (!maker->is_listed) VECTOR_PUSH(*all, maker);
    maker->is_listed = true;
  }
}

static void mark(Instr *instr, Instrs *marked) {
  if (!instr->moves_bits) VECTOR_PUSH(*marked, instr);
  instr->moves_bits = true;
}

static void mark_makers(Vals values, Instrs *marked) {
  for (int i = 0; i < values.count; i++)
    if (is_narrow(values.items[i]) && moves_data(values.items[i]->instr)) mark(values.items[i]->instr, marked);
}

static Val bitcast(Builder *b, Val x, bool to_bits) {
  Instr *cast = SCRATCH(b, Instr, 1);
  struct ValInfo result = {cast, 0, x->dtype, x->rank, x->dims};
  Val *values = arena_copy(&b->arena, (Val[]){x, arena_copy(&b->arena, &result, sizeof result)}, 2 * sizeof(Val));
  *cast = (Instr){"stablehlo.bitcast_convert", .operands = {1, values}, .results = {1, values + 1}};
  cast->moves_bits = to_bits;
  return values[1];
}

// The values as integers, or as floats. Each use gets a bitcast of its own, which therefore lies in the user's region.
static Vals converted(Builder *b, Vals values, bool to_bits) {
  Val *items = SCRATCH(b, Val, values.count);
  for (int i = 0; i < values.count; i++) {
    Val x = values.items[i];
    items[i] = is_narrow(x) && x->instr->moves_bits != to_bits ? bitcast(b, x, to_bits) : x;
  }
  return (Vals){values.count, items};
}

// Every instruction that will be printed, in any region, and the parameters.
static Instrs list_all(Builder *b, Vals results) {
  Instrs all = {0};
  list_makers(results, &all);
  list_makers((Vals){b->parameters.count, b->parameters.items}, &all);
  if (b->checks.count) list_makers(VALS(b->status), &all);
  if (b->last_call) list_makers(VALS(b->last_call), &all);
  for (int i = 0; i < b->functions.count; i++) list_makers(b->functions.items[i]->results, &all);
  for (int i = 0; i < all.count; i++) {
    const Instr *instr = all.items[i];
    list_makers(instr->operands, &all);
    for (int r = 0; r < COUNT_OF(instr->regions) && instr->regions[r]; r++)
      list_makers(instr->regions[r]->results, &all);
  }
  return all;
}

static bool has_narrow_values(const Instrs *all) {
  for (int i = 0; i < all->count; i++)
    for (int r = 0; r < all->items[i]->results.count; r++)
      if (is_narrow(all->items[i]->results.items[r])) return true;
  return false;
}

// XLA would take the conversion of the whole parameter out of a loop, and so read all of it.
static bool takes_part_of_parameter(const Instr *instr) {
  if (!instr->owner || !(instr_is(instr, "stablehlo.dynamic_slice") || instr_is(instr, "stablehlo.gather")))
    return false;
  Val source = instr->operands.items[0];
  while (instr_is(source->instr, "stablehlo.reshape") || instr_is(source->instr, "stablehlo.transpose"))
    source = source->instr->operands.items[0];
  return is_narrow(source) && !source->instr->name && !source->instr->owner;
}

static void mark_moves(Builder *b, const Instrs *all, Vals results) {
  Instrs marked = {0};
  mark_makers(results, &marked);
  for (int i = 0; i < b->parameters.count; i++) mark(b->parameters.items[i]->instr, &marked);
  for (int i = 0; i < all->count; i++)
    if (instr_is(all->items[i], "stablehlo.bitcast_convert") || takes_part_of_parameter(all->items[i]))
      mark(all->items[i], &marked);
  // A call into the host is told its dtype apart from its buffers. Each one's last operand comes from the one before.
  for (Val link = b->last_call; link && instr_is(link->instr, "stablehlo.custom_call");
       link = link->instr->operands.items[link->instr->operands.count - 1])
    mark(link->instr, &marked);

  for (int i = 0; i < marked.count; i++) {
    const Instr *instr = marked.items[i];
    mark_makers(instr->operands, &marked);
    for (int r = 0; r < COUNT_OF(instr->regions) && instr->regions[r]; r++) {
      const Region *region = instr->regions[r];
      for (int a = 0; a < region->arguments.count; a++) mark(region->arguments.items[a]->instr, &marked);
      mark_makers(region->results, &marked);
    }
  }
  VECTOR_FREE(marked);
}

Vals move_as_bits(Builder *b, Vals results) {
  Instrs all = list_all(b, results);
  if (has_narrow_values(&all) && !builder_can(b, CAN_MOVE_NARROW)) {
    mark_moves(b, &all, results);
    for (int i = 0; i < all.count; i++) {
      Instr *instr = all.items[i];
      instr->operands = converted(b, instr->operands, instr->moves_bits);
      for (int r = 0; r < COUNT_OF(instr->regions) && instr->regions[r]; r++)
        instr->regions[r]->results = converted(b, instr->regions[r]->results, instr->moves_bits);
    }
    for (int i = 0; i < b->functions.count; i++)
      b->functions.items[i]->results = converted(b, b->functions.items[i]->results, false);
    results = converted(b, results, true);
  }
  VECTOR_FREE(all);
  return results;
}
