// convolution.c: convolution over one to three dimensions, and its gradients.
//
// Three products make up all of them: the correlation, and its transposes in the input and in the weight. A transposed
// convolution is the second of these, so its gradients are the other two.
#include "base/memory.h"
#include "hlo/layout.h"
#include "ops/nn/window.h"

enum { BATCH, CHANNEL, SPATIAL };

// One instruction. The input is [batch, channel, ...] and the kernel [output channel, input channel, ...].
typedef struct {
  Window window;  // its padding is that before the input, and may be negative
  int64_t input_dilation[MAX_SPATIAL];
  int64_t feature_groups, batch_groups;
  bool is_wide;  // the result is in the compute dtype on every target
  bool gives_kernel;
} Product;

// The padding after the input that gives the result's extent. It may be negative. Up to a stride less one can be added
// to no effect, and the choice nearest to the padding before is taken: a library that pads both ends alike would
// otherwise need a padded or cropped copy of the input.
static int64_t trailing_padding(Builder *b, const Product *p, int axis, Val x, Shape shape) {
  const Window *w = &p->window;
  int64_t reach = (size_extent(b, shape.dims[SPATIAL + axis]) - 1) * w->stride[axis] + window_span(w, axis);
  int64_t least = reach - w->padding[axis] - ((val_extent(b, x, SPATIAL + axis) - 1) * p->input_dilation[axis] + 1);
  return MIN(MAX(least, w->padding[axis]), least + w->stride[axis] - 1);
}

// A TPU has no 64-bit convolution. A product of the patches is exact for every integer type.
static Val multiply_patches(Builder *b, const Product *p, Val x, Val kernel, Shape shape) {
  const Window *w = &p->window;
  for (int axis = w->rank - 1; axis >= 0; axis--) {
    int dim = SPATIAL + axis;
    x = v_dilate(b, x, dim, p->input_dilation[axis], v_like(b, x, 0));
    Val positions = window_positions(b, w, axis, shape.dims[dim]);
    Val inside = v_and(b, v_ge(b, positions, v_like(b, positions, 0)),
                       v_lt(b, positions, v_size(b, val_size(b, x, dim), val_dtype(positions))));
    x = v_take(b, x, dim, positions);
    x = v_keep(b, v_unsqueeze_dims(b, inside, dims_below(val_rank(x) - dim) & ~dims_below(2)), x);
  }
  static const char *const equations[] = {"ngciu,goci->ngou", "ngciujv,gocij->ngouv", "ngciujvkw,gocijk->ngouvw"};
  Size groups = size_const(b, p->feature_groups);
  x = v_split(b, x, CHANNEL, SHAPE(groups, val_size(b, kernel, 1)));
  kernel = v_split(b, kernel, 0, SHAPE(groups, size_div(b, val_size(b, kernel, 0), groups)));
  return v_merge(b, v_einsum(b, equations[w->rank - 1], x, kernel), CHANNEL, CHANNEL + 1);
}

// XLA's convolutions work in the orders that JAX's models use: [..., input channel, output channel] for a kernel, and
// [batch, ..., channel] for an image.
typedef struct {
  int64_t kernel[SPATIAL + MAX_SPATIAL], image[SPATIAL + MAX_SPATIAL];
} Orders;

static Orders channels_last(int rank) {
  Orders orders = {.image = {BATCH}};
  for (int dim = SPATIAL; dim < rank; dim++) orders.kernel[dim - SPATIAL] = orders.image[dim - 1] = dim;
  orders.kernel[rank - 2] = orders.image[rank - 1] = CHANNEL;
  return orders;
}

// In the dtype of x or the compute dtype. The padding of every dimension that is summed over reads as zeros.
static Val multiply(Builder *b, Product p, Val x, Val kernel, Shape shape) {
  DType dtype = val_dtype(x);
  Window *w = &p.window;
  if (builder_failed(b)) return val_poison();
  if (size_is(b, shape_numel(b, val_shape(x)), 0) || size_is(b, shape_numel(b, val_shape(kernel)), 0) ||
      size_is(b, shape_numel(b, shape), 0))
    return v_full(b, dtype_compute(dtype), shape, 0);
  for (int axis = 0; axis < w->rank; axis++) w->kernel[axis] = val_extent(b, kernel, SPATIAL + axis);
  if (dtype_is_integral(dtype)) return multiply_patches(b, &p, x, kernel, shape);

  const char *padding = "", *axes = (const char *[]){"0", "0, 1", "0, 1, 2"}[w->rank - 1];
  for (int axis = 0; axis < w->rank; axis++)
    padding = builder_format(b, "%s%s[%lld, %lld]", padding, axis ? ", " : "", (long long)w->padding[axis],
                             (long long)trailing_padding(b, &p, axis, x, shape));
  const char *attributes =
      builder_format(b,
                     "dimension_numbers = #stablehlo.conv<[b, f, %s]x[o, i, %s]->[b, f, %s]>, window_strides = %s, "
                     "padding = dense<[%s]> : tensor<%dx2xi64>, lhs_dilation = %s, rhs_dilation = %s, "
                     "feature_group_count = %lld : i64, batch_group_count = %lld : i64, %s",
                     axes, axes, axes, builder_array(b, w->rank, w->stride), padding, w->rank,
                     builder_array(b, w->rank, p.input_dilation), builder_array(b, w->rank, w->dilation),
                     (long long)p.feature_groups, (long long)p.batch_groups, precision_attribute(b, dtype));
  x = v_round_for_products(b, v_mask(b, x, ~DIM_BIT(BATCH), v_like(b, x, 0)));
  kernel = v_round_for_products(b, v_mask(b, kernel, ~DIM_BIT(0), v_like(b, x, 0)));
  DType result = product_dtype(b, dtype, p.is_wide ? dtype_compute(dtype) : dtype);
  Val y = builder_emit(b, "stablehlo.convolution", result, shape, VALS(x, kernel), attributes);
  Orders orders = channels_last(shape.rank);
  val_want_order(b, kernel, orders.kernel, READER_PRODUCT);
  // A weight's gradient takes the weight's order. Its first two dimensions are swapped as yet.
  if (p.gives_kernel) {
    orders.kernel[shape.rank - 2] = 0;
    orders.kernel[shape.rank - 1] = 1;
  }
  val_suggest_order(b, y, p.gives_kernel ? orders.kernel : orders.image);
  return y;
}

typedef struct {
  Val input, weight;
  Window window;
  int64_t groups;
  bool transposed, is_wide;
  Shape output;
} Convolution;

static Val correlate(Builder *b, const Convolution *c, Val x, Shape shape) {
  return multiply(b, (Product){c->window, {1, 1, 1}, c->groups, 1, c->is_wide}, x, c->weight, shape);
}

static Val transpose_in_input(Builder *b, const Convolution *c, Val y, Shape shape) {
  Product p = {c->window, .feature_groups = c->groups, .batch_groups = 1, .is_wide = c->is_wide};
  Size groups = size_const(b, c->groups);
  Val kernel = v_split(b, c->weight, 0, SHAPE(groups, size_div(b, val_size(b, c->weight, 0), groups)));
  kernel = v_merge(b, v_transpose(b, kernel, 1, 2), 0, 1);
  for (int axis = 0; axis < p.window.rank; axis++) {
    kernel = v_reverse(b, kernel, SPATIAL + axis);
    p.input_dilation[axis] = c->window.stride[axis];
    p.window.stride[axis] = 1;
    p.window.padding[axis] = window_span(&c->window, axis) - 1 - c->window.padding[axis];
  }
  return multiply(b, p, y, kernel, shape);
}

// The batch is summed over, as channels otherwise are, and y slides over x as a kernel.
static Val transpose_in_weight(Builder *b, const Convolution *c, Val x, Val y) {
  Product p = {c->window, {1, 1, 1}, 1, c->groups, .gives_kernel = true};
  for (int axis = 0; axis < p.window.rank; axis++) {
    p.window.stride[axis] = c->window.dilation[axis];
    p.window.dilation[axis] = c->window.stride[axis];
  }
  Shape shape = val_shape(c->weight), swapped = shape_with(shape_with(shape, 0, shape.dims[1]), 1, shape.dims[0]);
  return v_transpose(b, multiply(b, p, v_transpose(b, x, 0, 1), v_transpose(b, y, 0, 1), swapped), 0, 1);
}

static Shape transposed_places(Builder *b, Args *args, int index, const Window *w, Shape shape) {
  int64_t extra[MAX_SPATIAL];
  window_read(b, args, index, "output_padding", w->rank, 0, extra);
  for (int axis = 0; axis < w->rank; axis++) {
    if (extra[axis] >= w->stride[axis] && extra[axis] >= w->dilation[axis])
      builder_fail(b, ERR_RUNTIME, "output padding must be smaller than either stride or dilation, but got %lld",
                   (long long)extra[axis]);
    int64_t shift = window_span(w, axis) - w->stride[axis] - 2 * w->padding[axis] + extra[axis];
    Size size = size_affine(b, shape.dims[SPATIAL + axis], w->stride[axis], shift);
    if (size_lt(b, size, size_const(b, 1)))
      builder_fail(b, ERR_RUNTIME, "Output size is too small: dimension %d would have size %lld", SPATIAL + axis,
                   (long long)size_example(size));
    shape.dims[SPATIAL + axis] = size_as_dim(b, size);
  }
  return shape;
}

// The weight follows the input. The stride is followed by the padding, dilation, transposed, output_padding and groups.
// Returns the input, or poison.
static Val read_convolution(Builder *b, Args *args, int input, int stride, Convolution *c) {
  Val x = arg_tensor(args, input), weight = v_unpad(b, arg_tensor(args, input + 1), dims_below(MAX_RANK));
  int rank = val_rank(weight) - SPATIAL;
  const char *weight_text = shape_text(b, val_shape(weight)), *input_text = shape_text(b, val_shape(x));
  REQUIRE(b, rank >= 1 && rank <= MAX_SPATIAL, "weight should have three to five dimensions, but got %s", weight_text);
  REQUIRE(b, val_rank(x) == val_rank(weight), "Expected %d-dimensional input for weight %s, but got input of size %s",
          val_rank(weight), weight_text, input_text);
  check_same_dtype(b, x, weight);
  *c = (Convolution){compact_spatial(b, v_unpad(b, x, DIM_BIT(CHANNEL)), rank), weight, .window = {rank},
                     .groups = arg_int(args, stride + 5), .transposed = arg_bool(args, stride + 3)};
  window_read(b, args, stride, "stride", rank, 1, c->window.stride);
  window_read(b, args, stride + 1, "padding", rank, 0, c->window.padding);
  window_read(b, args, stride + 2, "dilation", rank, 1, c->window.dilation);
  for (int axis = 0; axis < rank; axis++) {
    c->window.kernel[axis] = val_extent(b, weight, SPATIAL + axis);
    REQUIRE(b, c->window.kernel[axis] > 0, "kernel size should be greater than zero, but got weight %s", weight_text);
  }

  int64_t outer = val_extent(b, weight, 0), channels = val_extent(b, c->input, CHANNEL);
  REQUIRE(b, c->groups > 0, "non-positive groups is not supported");
  REQUIRE(b, outer >= c->groups && outer % c->groups == 0,
          "Given groups=%lld, expected dimension 0 of the weight to be a positive multiple of it, but got weight %s",
          (long long)c->groups, weight_text);
  int64_t inner = val_extent(b, weight, 1) * c->groups, expected = c->transposed ? outer : inner;
  REQUIRE(b, channels == expected,
          "Given groups=%lld, weight of size %s, expected input%s to have %lld channels, but got %lld channels instead",
          (long long)c->groups, weight_text, input_text, (long long)expected, (long long)channels);
  Shape shape = val_shape(c->input);
  REQUIRE(b, !size_is(b, shape_numel(b, shape), 0) || size_is(b, shape_count(b, shape, dims_below(SPATIAL)), 0),
          "Only zero batch or zero channel inputs are supported, but got input shape: %s", input_text);

  // PyTorch gives an input without channels an output without any.
  shape.dims[CHANNEL] = size_const(b, channels == 0 ? 0 : c->transposed ? inner : outer);
  c->output = c->transposed ? transposed_places(b, args, stride + 4, &c->window, shape)
                            : window_places(b, &c->window, shape, false);
  return c->input;
}

// channels_last if either the input, at the index, or the weight is.
static Val finish(Builder *b, Args *args, int input, Val result) {
  result = v_cast(b, result, arg_dtype(args, input));
  return result_in_format_of(args, result_in_format_of(args, result, input), input + 1);
}

// Whether a bias can be added to a result in bf16 with one rounding for both. cuDNN does that for all but transposed
// and depthwise convolutions. It is worth asking, since for a wide result XLA gives cuDNN wide copies of the operands
// too.
static bool fuses_bias(Builder *b, const Convolution *c) {
  bool is_depthwise = c->groups > 1 && val_extent(b, c->weight, 1) == 1;
  return val_dtype(c->input) == DTYPE_BF16 && !c->transposed && !is_depthwise && builder_can(b, CAN_FUSE_BIAS);
}

// _convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, SymInt[] dilation,
//     bool transposed, SymInt[] output_padding, SymInt groups, ...) -> Tensor
static Val lower_convolution(Builder *b, Args *args) {
  Convolution c = {0};
  Val x = read_convolution(b, args, 0, 3, &c), bias = arg_optional(args, 2);
  if (builder_failed(b)) return val_poison();
  c.is_wide = bias && !fuses_bias(b, &c);
  Val y = c.transposed ? transpose_in_input(b, &c, x, c.output) : correlate(b, &c, x, c.output);
  if (!bias || size_is(b, val_size(b, x, CHANNEL), 0)) return finish(b, args, 0, y);

  REQUIRE(b, val_dtype(bias) == val_dtype(x), "Input type (%s) and bias type (%s) should be the same",
          dtype_name(val_dtype(x)), dtype_name(val_dtype(bias)));
  REQUIRE(b, shape_eq(b, val_shape(bias), SHAPE(c.output.dims[CHANNEL])),
          "expected bias to be 1-dimensional with %lld elements, but got bias of size %s instead",
          (long long)size_example(c.output.dims[CHANNEL]), shape_text(b, val_shape(bias)));
  return finish(b, args, 0, v_add(b, y, v_along(b, bias, CHANNEL, val_rank(y))));
}

// convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes, SymInt[] stride,
//     SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt groups,
//     bool[3] output_mask) -> (Tensor, Tensor, Tensor)
static Val lower_convolution_backward(Builder *b, Args *args) {
  Convolution c = {0};
  Val x = read_convolution(b, args, 1, 4, &c), grad = arg_tensor(args, 0);
  if (builder_failed(b) || !check_gradient_shape(b, grad, c.output) || !check_same_dtype(b, grad, x))
    return val_poison();
  grad = v_conform(b, grad, c.output);

  Val grads[3] = {0};
  Shape shape = val_shape(x);
  if (arg_wants(args, 10, 0))
    grads[0] =
        finish(b, args, 1, c.transposed ? correlate(b, &c, grad, shape) : transpose_in_input(b, &c, grad, shape));
  if (arg_wants(args, 10, 1))
    grads[1] = finish(b, args, 1, transpose_in_weight(b, &c, c.transposed ? grad : x, c.transposed ? x : grad));
  if (arg_wants(args, 10, 2)) {
    bool has_channels = !size_is(b, shape.dims[CHANNEL], 0);
    grads[2] = has_channels ? v_cast(b, v_sum(b, v_widen(b, grad), ~DIM_BIT(CHANNEL)), val_dtype(x))
                            : v_full(b, val_dtype(x), SHAPE(val_size(b, c.weight, 0)), 0);
  }
  return val_tuple(b, (Vals){3, grads});
}

const OpDef convolution_ops[] = {
    // PyTorch's `convolution` calls this one. A row for that would hide it from torch.jit.trace, which records only
    // this.
    {"_convolution", lower_convolution, REALS},
    {"convolution_backward", lower_convolution_backward, FLOATS},
    {0},
};
