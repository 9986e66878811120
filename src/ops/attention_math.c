#include "ops/attention_math.h"

#include <math.h>

#include "ops/random.h"

static Val split_heads(Builder *b, const Attention *a, Val x) { return v_split(b, x, HEAD, a->heads); }

static Val join_heads(Builder *b, Val x) { return v_merge(b, x, HEAD, HEAD + 1); }

// Those of the queries (dim 0) or of the keys (dim 1), within the whole.
static Val positions(Builder *b, const Attention *a, Shape scores, int dim) {
  Val own = v_iota(b, DTYPE_I32, shape_without(scores, DIM_BIT(BATCH) | DIM_BIT(HEAD)), dim);
  return a->first_query ? v_add(b, own, dim ? a->first_key : a->first_query) : own;
}

Val attention_scores(Builder *b, const Attention *a) {
  Val products = v_einsum(b, "bhgqd,bhkd->bhgqk", split_heads(b, a, a->query), a->key);
  Val scores = v_mul(b, join_heads(b, products), a->scale);
  Shape shape = val_shape(scores);
  if (a->bias) scores = v_add(b, scores, v_expand_loosely(b, v_cast(b, a->bias, val_dtype(scores)), shape));
  if (!a->is_causal && !a->first_query) return scores;
  Val queries = positions(b, a, shape, 0), keys = positions(b, a, shape, 1);
  Val visible = a->is_causal ? v_le(b, keys, queries) : NULL;
  if (a->window) visible = v_and(b, visible, v_le(b, v_sub(b, queries, keys), a->window));
  if (a->first_query) {
    Val exists = v_lt(b, keys, v_size(b, a->key_count, DTYPE_I32));
    visible = visible ? v_and(b, visible, exists) : exists;
  }
  return v_select(b, visible, scores, v_like(b, scores, -INFINITY));
}

// Each weight's row-major index within the whole, so that the tiles draw what the whole would.
static Val index_in_whole(Builder *b, const Attention *a, Shape shape) {
  Size one = size_const(b, 1);
  DType dtype = random_index_dtype(b, SHAPE(shape.dims[BATCH], shape.dims[HEAD], a->query_count, a->key_count));
  Val head = v_flat_iota(b, dtype, SHAPE(shape.dims[BATCH], shape.dims[HEAD], one, one));
  Val row = v_add(b, v_mul(b, head, v_size(b, a->query_count, dtype)), v_cast(b, positions(b, a, shape, 0), dtype));
  return v_add(b, v_mul(b, row, v_size(b, a->key_count, dtype)), v_cast(b, positions(b, a, shape, 1), dtype));
}

static Val drop(Builder *b, const Attention *a, Val x) {
  if (!a->random_key) return x;
  Val index = a->first_query ? index_in_whole(b, a, val_shape(x)) : v_random_index(b, val_shape(x));
  return dropout_apply(b, a->args, a->dropout, x, dropout_mask(b, a->args, a->dropout, a->random_key, index));
}

static Val is_minus_infinity(Builder *b, Val x) { return v_eq(b, x, v_like(b, x, -INFINITY)); }

Val attention_usable_peak(Builder *b, Val peak) { return v_keep(b, v_not(b, is_minus_infinity(b, peak)), peak); }

SoftmaxStep attention_advance(Builder *b, Val scores, Val *peak, Val *total) {
  DimSet keys = DIM_BIT(val_rank(scores) - 1);
  Val higher = v_max(b, *peak, v_max_keepdim(b, scores, keys)), usable = attention_usable_peak(b, higher);
  SoftmaxStep step = {v_exp(b, v_sub(b, scores, usable)), v_exp(b, v_sub(b, *peak, usable))};
  *peak = higher;
  *total = v_add(b, v_mul(b, *total, step.fading), v_sum_keepdim(b, step.weights, keys));
  return step;
}

static Val kept_weights(Builder *b, const Attention *a, Val weights) {
  return split_heads(b, a, v_cast(b, drop(b, a, weights), val_dtype(a->query)));
}

Val attention_mix(Builder *b, const Attention *a, Val weights) {
  return join_heads(b, v_einsum(b, "bhgqk,bhke->bhgqe", kept_weights(b, a, weights), a->value));
}

Attended attention_normalize(Builder *b, Val peak, Val total, Val mixed) {
  total = v_select(b, is_minus_infinity(b, peak), v_like(b, peak, 1), total);
  return (Attended){v_div(b, mixed, total), {attention_usable_peak(b, peak), total}};
}

Val attention_logsumexp(Builder *b, Normalizer normalizer) {
  return v_squeeze(b, v_add(b, normalizer.peak, v_log(b, normalizer.total)), DIM_BIT(3));
}

Val attention_expected(Builder *b, Val grad, Val output) {
  return v_sum_keepdim(b, v_mul(b, v_widen(b, grad), v_widen(b, output)), DIM_BIT(FEATURE));
}

AttentionGradients attention_gradients(Builder *b, const Attention *a, Val weights, Val grad, Val expected) {
  Val grouped_grad = split_heads(b, a, grad);
  Val grad_value = v_einsum(b, "bhgqk,bhgqe->bhke", kept_weights(b, a, weights), grouped_grad);
  Val grad_weights = drop(b, a, join_heads(b, v_einsum(b, "bhgqe,bhke->bhgqk", grouped_grad, a->value)));
  if (!expected) expected = v_sum_keepdim(b, v_mul(b, weights, grad_weights), DIM_BIT(3));
  Val grad_scores = v_mul(b, weights, v_sub(b, grad_weights, expected));
  Val scaled = split_heads(b, a, v_cast(b, v_mul(b, grad_scores, a->scale), val_dtype(a->query)));
  Val grad_query = join_heads(b, v_einsum(b, "bhgqk,bhkd->bhgqd", scaled, a->key));
  Val grad_key = v_einsum(b, "bhgqk,bhgqd->bhkd", scaled, split_heads(b, a, a->query));
  return (AttentionGradients){grad_query, grad_key, grad_value, grad_scores};
}
