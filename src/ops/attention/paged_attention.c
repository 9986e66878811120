// paged_attention.c: attention of packed sequences to a cache in pages, as inference servers keep it.
//
// One program serves any mix of sequences, and its work follows their true lengths: an outer loop runs over the tiles
// of queries that exist, and an inner one over the pages that a tile sees. In the equations: n tile, q query, k key,
// h key head, g group, d and e features.
#include <math.h>

#include "base/memory.h"
#include "ops/attention/attention_math.h"

enum {
  QUERY,
  KEY_CACHE,
  VALUE_CACHE,
  PAGE_TABLE,
  QUERY_STARTS,
  LENGTHS,
  SCALE,
  WINDOW,
  SOFTCAP,
  SINKS,
  VALUE_FEATURES,
  IS_CAUSAL
};
enum { TILE_QUERIES = 128, TILE_KEYS = 128, DECODED_TOGETHER = 8 };

typedef struct {
  Val query;                    // [row, key head, group, feature]
  Val keys, values, table;      // without values, a key's first features are its value
  Val starts, counts, lengths;  // of each sequence
  Val scale, window, softcap;
  Val sinks;  // [key head, 1, group, 1]
  int64_t page_size, tile_pages, value_features;
  bool is_causal;
} Paged;

// A way through the sequences that have tiles of one width.
typedef struct {
  const Paged *paged;
  int64_t width, together;
  Val tile_counts, tile_ends;  // of each sequence
} Pass;

// The tiles of one turn of the outer loop.
typedef struct {
  const Paged *paged;
  Val query;                       // [n, q, h, g, d]
  Val first_seen, last_seen;       // [n, q]; the positions of the keys that each query sees
  Val sequence, earliest, latest;  // [n, 1]; the positions of the keys that any of its queries sees
} Tiles;

static Val i32(Builder *b, int64_t value) { return v_int(b, DTYPE_I32, value); }

// [1, count]
static Val across(Builder *b, int64_t count) {
  return v_iota(b, DTYPE_I32, SHAPE(size_const(b, 1), size_const(b, count)), 1);
}

static Val earliest_seen(Builder *b, const Paged *p, Val position) {
  return p->window ? v_max(b, v_sub(b, position, p->window), i32(b, 0)) : v_zeros_like(b, position);
}

static Val latest_seen(Builder *b, const Paged *p, Val position, Val length) {
  if (p->is_causal) return position;
  Val last = v_sub(b, length, i32(b, 1));
  return p->window ? v_min(b, v_add(b, position, p->window), last) : last;
}

static Val is_between(Builder *b, Val x, Val low, Val high) { return v_and(b, v_ge(b, x, low), v_le(b, x, high)); }

enum { PAGES_DONE, PEAK, TOTAL, MIXED };

static Val next_page(Builder *b, const Tiles *t, const Val *state) {
  return v_add(b, v_div(b, t->earliest, i32(b, t->paged->page_size)), state[PAGES_DONE]);
}

static Val pages_remain(Builder *b, const Val *state, const void *context) {
  const Tiles *t = context;
  return v_any(b, v_le(b, v_mul(b, next_page(b, t, state), i32(b, t->paged->page_size)), t->latest));
}

static Val scores_of(Builder *b, const Tiles *t, Val keys, Val key_positions) {
  const Paged *p = t->paged;
  Val scores = v_mul(b, v_einsum(b, "nqhgd,nkhd->nhqgk", t->query, keys), p->scale);
  if (p->softcap) scores = v_mul(b, v_tanh(b, v_div(b, scores, p->softcap)), p->softcap);
  Val visible = is_between(b, v_unsqueeze(b, key_positions, 1), v_unsqueeze(b, t->first_seen, 2),
                           v_unsqueeze(b, t->last_seen, 2));
  return v_select(b, v_unsqueeze_dims(b, visible, DIM_BIT(1) | DIM_BIT(3)), scores, v_like(b, scores, -INFINITY));
}

// [n, k, h, d], in the query's dtype. Where buffers hold narrow floats as integers, the pages are taken as those.
// Otherwise XLA would convert the whole cache before the loop.
static Val take_pages(Builder *b, const Paged *p, Val cache, Val pages) {
  DType dtype = val_dtype(cache);
  bool as_bits = dtype_in(dtype, HALVES | FLOAT8S) && !builder_can(b, CAN_MOVE_NARROW);
  Val taken = v_merge(b, v_take(b, as_bits ? v_bitcast(b, cache, dtype_unsigned(dtype)) : cache, 0, pages), 1, 2);
  return v_cast(b, as_bits ? v_bitcast(b, taken, dtype) : taken, val_dtype(p->query));
}

static void attend_to_pages(Builder *b, Val *state, const void *context) {
  const Tiles *t = context;
  const Paged *p = t->paged;
  Val first = next_page(b, t, state);
  Val pages = v_gather(b, p->table, dims_below(2), VALS(t->sequence, v_add(b, first, across(b, p->tile_pages))));
  Val positions = v_add(b, v_mul(b, first, i32(b, p->page_size)), across(b, p->tile_pages * p->page_size));
  Val keys = take_pages(b, p, p->keys, pages);
  Val values = p->values ? take_pages(b, p, p->values, pages) : v_narrow(b, keys, 3, 0, p->value_features);
  // A slot that is not in use may hold NaN, which a weight of zero would not hide.
  Val is_used = is_between(b, positions, t->earliest, t->latest);
  values = v_keep(b, v_unsqueeze_dims(b, is_used, DIM_BIT(2) | DIM_BIT(3)), values);
  SoftmaxStep step = attention_advance(b, scores_of(b, t, keys, positions), &state[PEAK], &state[TOTAL]);
  Val mixed = v_einsum(b, "nhqgk,nkhe->nhqge", v_cast(b, step.weights, val_dtype(values)), values);
  state[MIXED] = v_add(b, v_mul(b, state[MIXED], step.fading), mixed);
  state[PAGES_DONE] = v_add(b, state[PAGES_DONE], i32(b, p->tile_pages));
}

// [n, q, h, g, e]
static Val attend(Builder *b, const Tiles *t) {
  Shape shape = val_shape(v_transpose(b, t->query, 1, 2)), column = shape_with(shape, 4, size_const(b, 1));
  DType compute = dtype_compute(val_dtype(t->query));
  const Paged *p = t->paged;
  // A sink is a key that has been seen already, and whose value is zero.
  Val peak = p->sinks ? v_expand(b, p->sinks, column) : v_full(b, compute, column, -INFINITY);
  Vals state = VALS(i32(b, 0), peak, v_full(b, compute, column, p->sinks ? 1 : 0),
                    v_full(b, compute, shape_with(shape, 4, size_const(b, p->value_features)), 0));
  const Val *ends = v_while(b, state, pages_remain, attend_to_pages, t).items;
  Val output = attention_normalize(b, ends[PEAK], ends[TOTAL], ends[MIXED]).output;
  return v_cast(b, v_transpose(b, output, 1, 2), val_dtype(t->query));
}

enum { TILES_DONE, OUTPUT };

static Val tiles_remain(Builder *b, const Val *state, const void *context) {
  const Pass *pass = context;
  return v_lt(b, state[TILES_DONE], v_sum(b, pass->tile_counts, DIM_BIT(0)));
}

static void attend_with_tiles(Builder *b, Val *state, const void *context) {
  const Pass *pass = context;
  const Paged *p = pass->paged;
  Val tile = v_add(b, state[TILES_DONE], v_transpose(b, across(b, pass->together), 0, 1));
  Val passed = v_sum_keepdim(b, v_cast(b, v_le(b, pass->tile_ends, tile), DTYPE_I32), DIM_BIT(1));
  Val is_tile = v_lt(b, passed, v_size(b, val_size(b, p->lengths, 0), DTYPE_I32));
  Tiles t = {p, .sequence = v_keep(b, is_tile, passed)};
  Val first_tile = v_take(b, v_sub(b, pass->tile_ends, pass->tile_counts), 0, t.sequence);
  Val first = v_mul(b, v_sub(b, tile, first_tile), i32(b, pass->width));
  Val offsets = v_add(b, first, across(b, pass->width));
  Val count = v_take(b, p->counts, 0, t.sequence), length = v_take(b, p->lengths, 0, t.sequence);
  Val cached = v_sub(b, length, count), positions = v_add(b, cached, offsets);
  Val exists = v_and(b, is_tile, v_lt(b, offsets, count));
  Val rows = v_add(b, v_take(b, p->starts, 0, t.sequence), offsets);
  t.query = v_take(b, p->query, 0, rows);
  t.first_seen = earliest_seen(b, p, positions);
  t.last_seen = v_select(b, exists, latest_seen(b, p, positions, length), i32(b, -1));
  t.earliest = earliest_seen(b, p, v_keep(b, is_tile, v_add(b, cached, first)));
  t.latest = v_max_keepdim(b, t.last_seen, DIM_BIT(1));
  Vals written = VALS(v_select(b, exists, rows, i32(b, -1)));
  state[OUTPUT] = v_scatter(b, state[OUTPUT], DIM_BIT(0), written, attend(b, &t), COMBINE_ASSIGN);
  state[TILES_DONE] = v_add(b, state[TILES_DONE], i32(b, pass->together));
}

static Val run_pass(Builder *b, const Paged *p, Val output, Val is_chosen, int64_t width, int64_t together) {
  Val tile_counts = v_keep(b, is_chosen, v_div(b, v_add(b, p->counts, i32(b, width - 1)), i32(b, width)));
  Pass pass = {p, width, together, tile_counts, v_scan(b, tile_counts, 0, COMBINE_SUM)};
  return v_while(b, VALS(i32(b, 0), output), tiles_remain, attend_with_tiles, &pass).items[OUTPUT];
}

// Unsound numbers must not reach the loops, whose lengths they decide.
static Val check_layout(Builder *b, const Paged *p) {
  int64_t table_pages = val_extent(b, p->table, 1);
  Val zero = i32(b, 0), rows = i32(b, val_extent(b, p->query, 0));
  Val in_order =
      v_and(b, is_between(b, p->starts, zero, rows), is_between(b, p->counts, zero, v_sub(b, rows, p->starts)));
  Val is_idle = v_le(b, p->counts, zero);
  Val fits = v_or(b, is_idle, is_between(b, p->lengths, p->counts, i32(b, table_pages * p->page_size)));
  Val earliest = v_unsqueeze(b, earliest_seen(b, p, v_sub(b, p->lengths, p->counts)), 1);
  Val first_slots = v_mul(b, across(b, table_pages), i32(b, p->page_size));
  Val is_read = v_and(b, v_gt(b, v_add(b, first_slots, i32(b, p->page_size)), earliest),
                      v_lt(b, first_slots, v_unsqueeze(b, v_keep(b, v_not(b, is_idle), p->lengths), 1)));
  v_check(b, in_order, ERR_RUNTIME, "query_starts must rise, from 0 or more to at most the query's rows");
  v_check(b, fits, ERR_RUNTIME, "a length is below its count of queries, or beyond its row of page_table");
  v_check(b, v_or(b, v_not(b, is_read), is_between(b, p->table, zero, i32(b, val_extent(b, p->keys, 0) - 1))),
          ERR_INDEX, "page_table names a page that the cache does not have");
  return v_all(b, v_and(b, in_order, fits));
}

static Val read_pinned(Builder *b, Args *args, int index, const char *name, int rank) {
  Val x = arg_tensor(args, index);
  REQUIRE(b, val_rank(x) == rank, "%s must be %dD, but has shape %s", name, rank, shape_text(b, val_shape(x)));
  REQUIRE(b, index < PAGE_TABLE || index > LENGTHS || val_dtype(x) == DTYPE_I32, "%s must be int32, but is %s", name,
          dtype_name(val_dtype(x)));
  return v_unpad(b, x, dims_below(rank));
}

static Val read_cache(Builder *b, Args *args, int index, const char *name, Val query) {
  Val cache = read_pinned(b, args, index, name, 4);
  REQUIRE(b, val_dtype(cache) == val_dtype(query) || dtype_in(val_dtype(cache), FLOAT8S),
          "%s must have the query's dtype, %s, or be float8, but is %s", name, dtype_name(val_dtype(query)),
          dtype_name(val_dtype(cache)));
  return cache;
}

static Val read_sinks(Builder *b, Args *args, Val query, Shape heads) {
  Val sinks = read_pinned(b, args, SINKS, "sinks", 1);
  REQUIRE(b, size_eq(b, val_size(b, sinks, 0), val_size(b, query, 1)),
          "for a query of %s, sinks must have a score for each head, but has shape %s", shape_text(b, val_shape(query)),
          shape_text(b, val_shape(sinks)));
  sinks = v_split(b, v_cast(b, sinks, dtype_compute(val_dtype(query))), 0, heads);
  return v_unsqueeze_dims(b, sinks, DIM_BIT(1) | DIM_BIT(3));
}

static Val lower_paged_attention(Builder *b, Args *args) {
  Val query = read_pinned(b, args, QUERY, "query", 3), starts = read_pinned(b, args, QUERY_STARTS, "query_starts", 1);
  Paged p = {.keys = read_cache(b, args, KEY_CACHE, "key_cache", query),
             .values = arg_given(args, VALUE_CACHE) ? read_cache(b, args, VALUE_CACHE, "value_cache", query) : NULL,
             .table = read_pinned(b, args, PAGE_TABLE, "page_table", 2),
             .lengths = read_pinned(b, args, LENGTHS, "lengths", 1),
             .is_causal = arg_bool(args, IS_CAUSAL)};
  if (builder_failed(b)) return val_poison();
  Val values = p.values ? p.values : p.keys;
  int64_t rows = val_extent(b, query, 0), heads = val_extent(b, query, 1), features = val_extent(b, query, 2);
  int64_t sequences = val_extent(b, p.lengths, 0), key_heads = val_extent(b, p.keys, 2);
  p.page_size = val_extent(b, p.keys, 1);
  REQUIRE(b,
          key_heads && heads % key_heads == 0 && p.page_size && val_extent(b, p.keys, 0) &&
              shape_eq(b, val_shape(p.keys), shape_with(val_shape(values), 3, size_const(b, features))),
          "for a query of %s the caches must be [pages, page size, a divisor of its heads, its features], but are %s "
          "and %s",
          shape_text(b, val_shape(query)), shape_text(b, val_shape(p.keys)), shape_text(b, val_shape(values)));
  p.value_features = p.values ? val_extent(b, p.values, 3) : arg_int_or(args, VALUE_FEATURES, 0);
  REQUIRE(b, p.values ? !arg_given(args, VALUE_FEATURES) : p.value_features > 0 && p.value_features <= features,
          "give either value_cache, or value_features from 1 to the keys' %lld", (long long)features);
  REQUIRE(b, val_extent(b, p.table, 0) == sequences && val_extent(b, starts, 0) == sequences + 1,
          "for %lld lengths, page_table must have as many rows, and query_starts one entry more", (long long)sequences);
  int64_t table_pages = val_extent(b, p.table, 1), window = arg_int_or(args, WINDOW, 0);
  REQUIRE(b, table_pages && table_pages * p.page_size < INT32_MAX / 2 && rows < INT32_MAX / 2,
          "a row of page_table must hold from 1 to 2^30 - 2 tokens, and so at most may the query");
  REQUIRE(b, window >= 0, "window must not be negative");
  REQUIRE(b, !arg_given(args, SOFTCAP) || arg_above(args, SOFTCAP, 0), "softcap must be positive");

  DType compute = dtype_compute(val_dtype(query));
  Shape split_heads = SHAPE(size_const(b, key_heads), size_const(b, heads / key_heads));
  p.query = v_split(b, query, 1, split_heads);
  p.sinks = arg_given(args, SINKS) ? read_sinks(b, args, query, split_heads) : NULL;
  Val output = v_full(b, val_dtype(query), shape_with(val_shape(p.query), 3, size_const(b, p.value_features)), 0);
  if (!rows || !sequences || !heads) return v_merge(b, output, 1, 2);
  p.scale = arg_scalar_or(args, SCALE, compute, 1 / sqrt((double)MAX(features, 1)));
  p.window = arg_given(args, WINDOW) ? i32(b, MIN(window, INT32_MAX / 2)) : NULL;
  p.softcap = arg_given(args, SOFTCAP) ? arg_scalar(args, SOFTCAP, compute) : NULL;
  p.tile_pages = MIN(MAX(TILE_KEYS / p.page_size, 1), table_pages);
  p.starts = v_narrow(b, starts, 0, 0, sequences);
  p.counts = v_sub(b, v_narrow(b, starts, 0, 1, sequences), p.starts);
  p.counts = v_keep(b, check_layout(b, &p), p.counts);
  // A sequence that decodes has one query, so several of them share a turn.
  output = run_pass(b, &p, output, v_eq(b, p.counts, i32(b, 1)), 1, MIN(DECODED_TOGETHER, MIN(sequences, rows)));
  if (rows > 1) output = run_pass(b, &p, output, v_gt(b, p.counts, i32(b, 1)), MIN(TILE_QUERIES, rows), 1);
  return v_merge(b, output, 1, 2);
}

const OpDef paged_attention_ops[] = {
    {"_paged_attention", lower_paged_attention, FLOATS,
     .schema = "(Tensor query, Tensor key_cache, Tensor? value_cache, Tensor page_table, Tensor query_starts, "
               "Tensor lengths, float? scale, int? window, float? softcap, Tensor? sinks, int? value_features, "
               "bool is_causal) -> Tensor"},
    {0},
};
