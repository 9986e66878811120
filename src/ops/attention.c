// attention.c: scaled dot-product attention as one op, forward and backward.
//
// Query heads are split as [key head, group], so that grouped heads share their keys without copying them. In the
// equations: b batch, h key head, g group, q query, k key, d and e features.
#include "ops/attention.h"

#include <math.h>

#include "ops/args.h"
#include "ops/random.h"
#include "ops/softmax.h"

enum { BATCH, HEAD, QUERY, FEATURE };

bool attention_accepts(View query, View key, View value, bool groups_heads) {
  if (query.rank != 4 || key.rank != 4 || value.rank != 4 || !dtype_in(query.dtype, FLOATS)) return false;
  if (!view_numel(&query) || !view_numel(&key) || !view_numel(&value)) return false;
  bool heads_fit = groups_heads ? query.sizes[HEAD] % key.sizes[HEAD] == 0 : query.sizes[HEAD] == key.sizes[HEAD];
  for (int d = BATCH; d < FEATURE; d++)
    if (key.sizes[d] != value.sizes[d]) return false;
  return heads_fit && query.sizes[BATCH] == key.sizes[BATCH] && query.sizes[FEATURE] == key.sizes[FEATURE];
}

typedef struct {
  Val query, key, value, bias;
  Shape heads;  // key heads, and the group of query heads on each
  Val scale;
  bool is_causal;
  int dropout;  // the index of its probability among the arguments
} Attention;

static Val split_heads(Builder *b, const Attention *a, Val x) { return v_split(b, x, HEAD, a->heads); }

static Val join_heads(Builder *b, Val x) { return v_merge(b, x, HEAD, HEAD + 1); }

// Where an op has its arguments. The key and the value follow the query, and is_causal the dropout probability.
typedef struct {
  int query, bias, dropout, scale;
  int seed;  // of a backward op
} Places;

static Attention read_attention(Builder *b, Args *args, Places at) {
  Attention a = {arg_tensor(args, at.query),
                 arg_tensor(args, at.query + 1),
                 arg_tensor(args, at.query + 2),
                 arg_optional(args, at.bias),
                 .is_causal = arg_bool(args, at.dropout + 1),
                 .dropout = at.dropout};
  if (val_rank(a.query) != 4 || val_rank(a.key) != 4 || val_rank(a.value) != 4)
    builder_fail(b, ERR_RUNTIME, "query, key and value must each have 4 dimensions");
  if (a.is_causal && a.bias) builder_fail(b, ERR_RUNTIME, "Explicit attn_mask should not be set when is_causal=True");
  check_same_dtype(b, a.query, a.key);
  check_same_dtype(b, a.query, a.value);
  Size key_heads = val_size(b, a.key, HEAD);
  a.heads = SHAPE(key_heads, size_div(b, val_size(b, a.query, HEAD), key_heads));
  DType compute = dtype_compute(val_dtype(a.query));
  a.scale = arg_given(args, at.scale) ? arg_as(args, at.scale, compute)
                                      : v_rsqrt(b, v_size(b, val_size(b, a.query, FEATURE), compute));
  return a;
}

// [batch, query head, query, key], in the compute dtype.
static Val scores_of(Builder *b, const Attention *a) {
  Val products = v_einsum(b, "bhgqd,bhkd->bhgqk", split_heads(b, a, a->query), a->key);
  Val scores = v_mul(b, join_heads(b, products), a->scale);
  Shape shape = val_shape(scores);
  if (a->bias) scores = v_add(b, scores, v_expand_loosely(b, v_cast(b, a->bias, val_dtype(scores)), shape));
  if (!a->is_causal) return scores;
  Shape plane = shape_without(shape, DIM_BIT(BATCH) | DIM_BIT(HEAD));
  Val visible = v_le(b, v_iota(b, DTYPE_I32, plane, 1), v_iota(b, DTYPE_I32, plane, 0));
  return v_select(b, visible, scores, v_like(b, scores, -INFINITY));
}

static Val drop(Builder *b, Args *args, const Attention *a, Val key, Val x) {
  if (arg_equals(args, a->dropout, 0)) return x;
  return dropout_apply(b, args, a->dropout, x, dropout_mask(b, args, a->dropout, key, val_shape(x)));
}

// Callers go on to merge the heads of each position, which this order makes a view.
static Val with_heads_inside(Args *args, Val x) {
  return result_in_order(args, x, (int64_t[]){BATCH, QUERY, HEAD, FEATURE});
}

static Val attend(Builder *b, Args *args, Places at) {
  Attention a = read_attention(b, args, at);
  REQUIRE(b, arg_within(args, a.dropout, 0, 1), "dropout probability has to be between 0 and 1, but got %g",
          arg_example(args, a.dropout));
  DType dtype = val_dtype(a.query);
  Val scores = scores_of(b, &a);

  // A row with every key masked gives zeros, not NaN.
  Val peak = v_max_keepdim(b, scores, DIM_BIT(3));
  Val is_masked = v_eq(b, peak, v_like(b, peak, -INFINITY));
  peak = v_keep(b, v_not(b, is_masked), peak);
  Val weights = v_exp(b, v_sub(b, scores, peak));
  Val total = v_select(b, is_masked, v_like(b, peak, 1), v_sum_keepdim(b, weights, DIM_BIT(3)));

  Val key = arg_equals(args, a.dropout, 0) ? v_int(b, DTYPE_U64, 0) : arg_random_key(args);
  Val kept = split_heads(b, &a, v_cast(b, drop(b, args, &a, key, weights), dtype));
  Val output = v_div(b, join_heads(b, v_einsum(b, "bhgqk,bhke->bhgqe", kept, a.value)), total);
  Val logsumexp = v_squeeze(b, v_add(b, peak, v_log(b, total)), DIM_BIT(3));
  Val seed = v_bitcast(b, key, DTYPE_I64);
  return val_tuple(b, VALS(with_heads_inside(args, v_cast(b, output, dtype)), logsumexp, NULL, NULL,
                           val_integer(b, val_size(b, a.query, QUERY)), val_integer(b, val_size(b, a.key, QUERY)), seed,
                           v_like(b, seed, 0), NULL));
}

// The gradients of the query, the key, the value and the bias.
static Val attend_backward(Builder *b, Args *args, Places at, bool wants_bias) {
  if (!arg_given(args, 0)) return val_tuple(b, VALS(NULL, NULL, NULL, NULL));
  Attention a = read_attention(b, args, at);
  DType dtype = val_dtype(a.query);
  Val grad = arg_as(args, 0, dtype), grouped_grad = split_heads(b, &a, grad);
  Val key = arg_equals(args, a.dropout, 0) ? NULL : v_bitcast(b, arg_tensor(args, at.seed), DTYPE_U64);

  // The saved logsumexp would spare these two reductions, but under a mask of -1e38 it has lost the sum to rounding.
  Val weights = softmax_or_zeros(b, scores_of(b, &a), 3);
  Val kept = split_heads(b, &a, v_cast(b, drop(b, args, &a, key, weights), dtype));
  Val grad_value = v_einsum(b, "bhgqk,bhgqe->bhke", kept, grouped_grad);

  Val grad_weights = drop(b, args, &a, key, join_heads(b, v_einsum(b, "bhgqe,bhke->bhgqk", grouped_grad, a.value)));
  Val expected = v_sum_keepdim(b, v_mul(b, weights, grad_weights), DIM_BIT(3));
  Val grad_scores = v_mul(b, weights, v_sub(b, grad_weights, expected));
  Val scaled = split_heads(b, &a, v_cast(b, v_mul(b, grad_scores, a.scale), dtype));
  Val grad_query = join_heads(b, v_einsum(b, "bhgqk,bhkd->bhgqd", scaled, a.key));
  Val grad_key = v_einsum(b, "bhgqk,bhgqd->bhkd", scaled, split_heads(b, &a, a.query));

  Val grad_bias = NULL;
  if (a.bias && wants_bias) grad_bias = v_cast(b, v_sum_to(b, grad_scores, val_shape(a.bias)), val_dtype(a.bias));
  return val_tuple(
      b, VALS(result_like(args, v_cast(b, grad_query, dtype), 1), result_like(args, v_cast(b, grad_key, dtype), 2),
              result_like(args, v_cast(b, grad_value, dtype), 3), grad_bias));
}

// _scaled_dot_product_fused_attention_overrideable(Tensor query, Tensor key, Tensor value, Tensor? attn_bias,
//     float dropout_p, bool is_causal, bool return_debug_mask, *, float? scale) -> (Tensor output, Tensor logsumexp,
//     Tensor cum_seq_q, Tensor cum_seq_k, SymInt max_q, SymInt max_k, Tensor philox_seed, Tensor philox_offset,
//     Tensor debug_attn_mask)
static Val lower_attention(Builder *b, Args *args) { return attend(b, args, (Places){0, 3, 4, 7}); }

// _scaled_dot_product_fused_attention_overrideable_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value,
//     Tensor attn_bias, bool[4] grad_input_mask, Tensor out, Tensor logsumexp, Tensor cum_seq_q, Tensor cum_seq_k,
//     SymInt max_q, SymInt max_k, float dropout_p, bool is_causal, Tensor philox_seed, Tensor philox_offset, *,
//     float? scale) -> (Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor grad_attn_bias)
static Val lower_attention_backward(Builder *b, Args *args) {
  return attend_backward(b, args, (Places){1, 4, 12, 16, 14}, arg_wants(args, 5, 3));
}

// _scaled_dot_product_cudnn_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_bias,
//     bool compute_log_sumexp, float dropout_p, bool is_causal, bool return_debug_mask, *, float? scale)
// It has the same results. Programs that were traced on CUDA call it.
static Val lower_cudnn_attention(Builder *b, Args *args) { return attend(b, args, (Places){0, 3, 5, 8}); }

// _scaled_dot_product_cudnn_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out,
//     Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, Tensor attn_bias, Tensor cum_seq_q, Tensor cum_seq_k,
//     SymInt max_q, SymInt max_k, float dropout_p, bool is_causal, *, float? scale) -> (Tensor, Tensor, Tensor)
static Val lower_cudnn_attention_backward(Builder *b, Args *args) {
  return val_tuple(b, (Vals){3, val_items(b, attend_backward(b, args, (Places){1, 8, 13, 15, 6}, false)).items});
}

const OpDef attention_ops[] = {
    {"_scaled_dot_product_cudnn_attention", lower_cudnn_attention, FLOATS, RANDOM},
    {"_scaled_dot_product_cudnn_attention_backward", lower_cudnn_attention_backward, FLOATS},
    {"_scaled_dot_product_fused_attention_overrideable", lower_attention, FLOATS, RANDOM},
    {"_scaled_dot_product_fused_attention_overrideable_backward", lower_attention_backward, FLOATS},
    {0},
};
