// layout.h: chooses the order in which dimensions lie in memory, within a program and at its edges.
//
// An order lists the dimensions from outermost to innermost, and NULL is row-major. Lowerings ignore all this, and
// see each value in PyTorch's order of dimensions. Afterwards, values that elementwise instructions join are given one
// order: that of a buffer among them, or else the one in which a convolution makes its result. Those instructions are
// then rewritten in that order, which leaves transposes only where two orders meet.
#pragma once

#include "hlo/builder.h"

// A parameter of the given shape, whose buffer holds its dimensions in the order.
Val builder_parameter_in_order(Builder *b, DType dtype, Shape shape, const int64_t *order, bool donated);

// A lookup outranks a product, since one in a transposed table would transpose all of it.
typedef enum { READER_NONE, READER_UPDATE, READER_PRODUCT, READER_LOOKUP } Reader;

// For a lowering: an instruction reads x best in this order. It counts if x is a parameter, transposed or converted.
void val_want_order(Builder *b, Val x, const int64_t *order, Reader reader);
// For a lowering: the instruction that made x writes it best in this order.
void val_suggest_order(Builder *b, Val x, const int64_t *order);

typedef struct {
  Reader reader;
  bool is_row_major;
  int64_t order[MAX_RANK];
} WantedOrder;
// What the first reader of the highest rank wants of a parameter.
WantedOrder builder_wanted_order(Builder *b, int parameter);

// Call this once, when all has been lowered. Without it the program stays as it was written.
void builder_choose_orders(Builder *b);
// The two below follow that.

// Sets the order in which each result is best stored. One that replaces a donated parameter keeps that one's order, or
// else the next call would need another program.
void builder_orders_of_results(Builder *b, Vals results, const int64_t **orders);
// This is the same for all parameters that elementwise instructions join, as an optimizer joins a weight and its state.
const void *builder_group_of(Builder *b, int parameter);
