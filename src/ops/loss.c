// loss.c: loss functions and their gradients.
#include "ops/args.h"

enum { REDUCTION_NONE, REDUCTION_MEAN, REDUCTION_SUM };

// Each sample's class and weight, which is zero for a sample that is ignored.
typedef struct {
  Val classes, counts, weights;
} Targets;

// The target is the argument at the index, and the weight, reduction and ignore_index follow it.
static Targets read_targets(Builder *b, Args *args, int index, Val scores) {
  int rank = val_rank(scores);
  Val target = arg_tensor(args, index), weight = arg_optional(args, index + 1);
  Size class_count = val_size(b, scores, rank - 1);
  if (rank < 1 || rank > 2) builder_fail(b, ERR_RUNTIME, "input tensor should be 1D or 2D");
  if (val_rank(target) > 1) builder_fail(b, ERR_RUNTIME, "0D or 1D target tensor expected, multi-target not supported");
  if (val_dtype(target) != DTYPE_I64 && val_dtype(target) != DTYPE_U8)
    builder_fail(b, ERR_RUNTIME, "expected target dtype to be int64 or uint8, but got %s",
                 dtype_name(val_dtype(target)));
  if (rank == 2 && !size_eq(b, val_size(b, scores, 0), val_size(b, target, 0)))
    builder_fail(b, ERR_RUNTIME, "size mismatch (got input: %s, target: %s)", shape_text(b, val_shape(scores)),
                 shape_text(b, val_shape(target)));
  if (weight && (val_rank(weight) > 1 || !size_eq(b, val_size(b, weight, 0), class_count)))
    builder_fail(b, ERR_RUNTIME, "weight tensor should be defined either for all %lld classes or no classes",
                 (long long)size_example(class_count));
  if (weight) check_same_dtype(b, scores, weight);

  target = v_cast(b, rank == 1 ? v_reshape(b, target, SCALAR_SHAPE) : target, DTYPE_I64);
  Targets targets = {.counts = v_ne(b, target, v_int(b, DTYPE_I64, arg_int(args, index + 3)))};
  targets.classes = v_checked_index(b, v_keep(b, targets.counts, target), class_count, false, ERR_INDEX);
  DType compute = dtype_compute(val_dtype(scores));
  Val weights = weight ? v_take(b, v_flatten(b, v_widen(b, weight)), 0, targets.classes) : v_float(b, compute, 1);
  targets.weights = v_keep(b, targets.counts, weights);
  return targets;
}

// nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index)
//     -> (Tensor output, Tensor total_weight)
static Val lower_nll_loss(Builder *b, Args *args) {
  Val scores = arg_tensor(args, 0);
  Targets targets = read_targets(b, args, 1, scores);
  int last = val_rank(scores) - 1;
  int64_t reduction = arg_int(args, 3);
  if (builder_failed(b)) return val_poison();

  Val picked = v_squeeze(b, v_take_along(b, scores, last, v_unsqueeze(b, targets.classes, last)), DIM_BIT(last));
  Val loss = v_keep(b, targets.counts, v_neg(b, v_mul(b, v_widen(b, picked), targets.weights)));
  Val total = v_sum(b, targets.weights, DIM_BIT(0));
  if (reduction != REDUCTION_NONE) loss = v_sum(b, loss, DIM_BIT(0));
  if (reduction == REDUCTION_MEAN) loss = v_div(b, loss, total);
  if (reduction == REDUCTION_NONE && last == 1) total = v_like(b, total, 0);
  return val_tuple(b, VALS(v_cast(b, loss, val_dtype(scores)), v_cast(b, total, val_dtype(scores))));
}

// nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index,
//     Tensor total_weight) -> Tensor
static Val lower_nll_loss_backward(Builder *b, Args *args) {
  Val scores = arg_tensor(args, 1);
  Targets targets = read_targets(b, args, 2, scores);
  int last = val_rank(scores) - 1;
  if (builder_failed(b)) return val_poison();

  Val grad = v_neg(b, v_mul(b, v_widen(b, arg_tensor(args, 0)), targets.weights));
  if (arg_int(args, 4) == REDUCTION_MEAN) grad = v_div(b, grad, v_widen(b, arg_tensor(args, 6)));
  grad = v_cast(b, v_keep(b, targets.counts, grad), val_dtype(scores));
  // A comparison fuses into whatever uses the gradient, which a scatter would not.
  Val column = v_iota(b, val_dtype(targets.classes), val_shape(scores), last);
  return v_keep(b, v_eq(b, column, v_unsqueeze(b, targets.classes, last)), v_unsqueeze(b, grad, last));
}

const OpDef loss_ops[] = {
    {"nll_loss_forward", lower_nll_loss, FLOATS},
    {"nll_loss_backward", lower_nll_loss_backward, FLOATS},
    {0},
};
