// matmul.c: matrix products.
#include "ops/args.h"

// In the compute dtype. The operands are the argument at the index and the next.
static Val product(Builder *b, Args *args, int index, int rank) {
  Val x = arg_tensor(args, index), y = arg_tensor(args, index + 1);
  REQUIRE(b, val_rank(x) == rank && val_rank(y) == rank, "expected %dD tensors, but got %dD and %dD", rank, val_rank(x),
          val_rank(y));
  bool fits = size_eq(b, val_size(b, x, rank - 1), val_size(b, y, rank - 2)) &&
              (rank == 2 || size_eq(b, val_size(b, x, 0), val_size(b, y, 0)));
  REQUIRE(b, fits, "mat1 and mat2 shapes cannot be multiplied (%s and %s)", shape_text(b, val_shape(x)),
          shape_text(b, val_shape(y)));
  check_same_dtype(b, x, y);
  return v_matmul(b, x, y);
}

// beta * self + alpha * term, where self is argument 0, beta 3 and alpha 4. A beta of 0 ignores even NaN in self.
static Val accumulate(Builder *b, Args *args, Val term) {
  DType dtype = arg_dtype(args, 1), compute = val_dtype(term);
  REQUIRE(b, arg_dtype(args, 0) == dtype, "self and the factors must have the same dtype, but got %s and %s",
          dtype_name(arg_dtype(args, 0)), dtype_name(dtype));
  Val self = v_expand_loosely(b, arg_as(args, 0, compute), val_shape(term));
  if (!arg_equals(args, 4, 1)) term = v_mul(b, term, arg_scalar(args, 4, compute));
  if (arg_equals(args, 3, 0)) return v_cast(b, term, dtype);
  if (!arg_equals(args, 3, 1)) self = v_mul(b, self, arg_scalar(args, 3, compute));
  return v_cast(b, v_add(b, term, self), dtype);
}

// mm(Tensor self, Tensor mat2) -> Tensor
static Val lower_mm(Builder *b, Args *args) { return v_cast(b, product(b, args, 0, 2), arg_dtype(args, 0)); }

// bmm(Tensor self, Tensor mat2) -> Tensor
static Val lower_bmm(Builder *b, Args *args) { return v_cast(b, product(b, args, 0, 3), arg_dtype(args, 0)); }

// addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor
static Val lower_addmm(Builder *b, Args *args) { return accumulate(b, args, product(b, args, 1, 2)); }

// baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1) -> Tensor
static Val lower_baddbmm(Builder *b, Args *args) { return accumulate(b, args, product(b, args, 1, 3)); }

const OpDef matmul_ops[] = {
    {"mm", lower_mm, NUMBERS},
    {"bmm", lower_bmm, NUMBERS},
    {"addmm", lower_addmm, NUMBERS},
    {"baddbmm", lower_baddbmm, NUMBERS},
    {0},
};
