// number.h: a Python scalar on the host, and its casts.
#pragma once

#include <stdint.h>

#include "base/dtype.h"

typedef enum {
  NUMBER_VARIABLE,  // each launch supplies it
  NUMBER_LITERAL,   // a constant of the program
  NUMBER_KEY,       // variable, and drawn anew for each call of the recording
  NUMBER_GROUP,     // variable: the id of a collective's process group
} NumberRole;

typedef struct {
  DType dtype;      // BOOL, I64, U64, F64 or C128
  int64_t integer;  // of the integral dtypes
  double real, imag;
  NumberRole role;
} Number;

static inline Number number_int(int64_t value) { return (Number){DTYPE_I64, value, (double)value, 0}; }
static inline Number number_float(double value) { return (Number){DTYPE_F64, 0, value, 0}; }

// Whether PyTorch converts the number to dtype without reporting an overflow.
bool number_fits(Number number, DType dtype);

// The number cast to an integral dtype, before it is cut to that dtype's width.
int64_t number_to_integer(Number number, DType dtype);

// The dtype in which a value of dtype travels to the device: one of whole 32-bit words.
DType number_carrier(DType dtype);
// Casts the number to dtype and writes it as its carrier.
void number_pack(Number number, DType dtype, uint32_t *words);
