// paged_attention.c: causal attention of packed sequences to a cache in pages, as inference servers keep it.
//
// One program serves any mix of sequences, and its work follows their true lengths: an outer loop runs over the tiles
// of queries that exist, and an inner one over the pages that a tile sees. In the equations: n tile, q query, k key,
// h key head, g group, d and e features.
#include <math.h>

#include "base/memory.h"
#include "ops/attention/attention_math.h"

enum { QUERY, KEY_CACHE, VALUE_CACHE, PAGE_TABLE, QUERY_STARTS, LENGTHS, SCALE, WINDOW, SOFTCAP };
enum { TILE_QUERIES = 128, TILE_KEYS = 128, DECODED_TOGETHER = 8 };

typedef struct {
  Val query;  // [row, key head, group, feature]
  Val keys, values, table;
  Val starts, counts, lengths;  // of each sequence
  Val scale, window, softcap;
  int64_t page_size, tile_pages;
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
  Val positions;                   // [n, q]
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
  Val own = v_unsqueeze(b, t->positions, 2);
  Val visible = is_between(b, v_unsqueeze(b, key_positions, 1), earliest_seen(b, p, own), own);
  return v_select(b, v_unsqueeze_dims(b, visible, DIM_BIT(1) | DIM_BIT(3)), scores, v_like(b, scores, -INFINITY));
}

// [n, k, h, d]. Where buffers hold narrow floats as integers, the pages are taken as those. Otherwise XLA would convert
// the whole cache before the loop.
static Val take_pages(Builder *b, Val cache, Val pages) {
  DType dtype = val_dtype(cache);
  bool as_bits = dtype_in(dtype, HALVES) && !builder_can(b, CAN_MOVE_NARROW);
  Val taken = v_merge(b, v_take(b, as_bits ? v_bitcast(b, cache, dtype_unsigned(dtype)) : cache, 0, pages), 1, 2);
  return as_bits ? v_bitcast(b, taken, dtype) : taken;
}

static void attend_to_pages(Builder *b, Val *state, const void *context) {
  const Tiles *t = context;
  const Paged *p = t->paged;
  Val first = next_page(b, t, state);
  Val pages = v_gather(b, p->table, dims_below(2), VALS(t->sequence, v_add(b, first, across(b, p->tile_pages))));
  Val positions = v_add(b, v_mul(b, first, i32(b, p->page_size)), across(b, p->tile_pages * p->page_size));
  Val keys = take_pages(b, p->keys, pages), values = take_pages(b, p->values, pages);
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
  Vals state = VALS(i32(b, 0), v_full(b, compute, column, -INFINITY), v_full(b, compute, column, 0),
                    v_full(b, compute, shape_with(shape, 4, val_size(b, t->paged->values, 3)), 0));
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
  Val count = v_take(b, p->counts, 0, t.sequence), cached = v_sub(b, v_take(b, p->lengths, 0, t.sequence), count);
  Val exists = v_and(b, is_tile, v_lt(b, offsets, count));
  Val rows = v_add(b, v_take(b, p->starts, 0, t.sequence), offsets);
  t.query = v_take(b, p->query, 0, rows);
  t.positions = v_select(b, exists, v_add(b, cached, offsets), i32(b, -1));
  t.earliest = earliest_seen(b, p, v_keep(b, is_tile, v_add(b, cached, first)));
  t.latest = v_max_keepdim(b, t.positions, DIM_BIT(1));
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
  REQUIRE(b, index < PAGE_TABLE || val_dtype(x) == DTYPE_I32, "%s must be int32, but is %s", name,
          dtype_name(val_dtype(x)));
  return v_unpad(b, x, dims_below(rank));
}

static Val lower_paged_attention(Builder *b, Args *args) {
  Val query = read_pinned(b, args, QUERY, "query", 3), starts = read_pinned(b, args, QUERY_STARTS, "query_starts", 1);
  Paged p = {.keys = read_pinned(b, args, KEY_CACHE, "key_cache", 4),
             .values = read_pinned(b, args, VALUE_CACHE, "value_cache", 4),
             .table = read_pinned(b, args, PAGE_TABLE, "page_table", 2),
             .lengths = read_pinned(b, args, LENGTHS, "lengths", 1)};
  if (builder_failed(b) || !check_same_dtype(b, query, p.keys) || !check_same_dtype(b, query, p.values))
    return val_poison();
  int64_t rows = val_extent(b, query, 0), heads = val_extent(b, query, 1), features = val_extent(b, query, 2);
  int64_t sequences = val_extent(b, p.lengths, 0), key_heads = val_extent(b, p.keys, 2);
  p.page_size = val_extent(b, p.keys, 1);
  REQUIRE(b,
          key_heads && heads % key_heads == 0 && p.page_size && val_extent(b, p.keys, 0) &&
              shape_eq(b, val_shape(p.keys), shape_with(val_shape(p.values), 3, size_const(b, features))),
          "for a query of %s the caches must be [pages, page size, a divisor of its heads, its features], but are %s "
          "and %s",
          shape_text(b, val_shape(query)), shape_text(b, val_shape(p.keys)), shape_text(b, val_shape(p.values)));
  REQUIRE(b, val_extent(b, p.table, 0) == sequences && val_extent(b, starts, 0) == sequences + 1,
          "for %lld lengths, page_table must have as many rows, and query_starts one entry more", (long long)sequences);
  int64_t table_pages = val_extent(b, p.table, 1), window = arg_int_or(args, WINDOW, 0);
  REQUIRE(b, table_pages && table_pages * p.page_size < INT32_MAX / 2 && rows < INT32_MAX / 2,
          "a row of page_table must hold from 1 to 2^30 - 2 tokens, and so at most may the query");
  REQUIRE(b, window >= 0, "window must not be negative");
  REQUIRE(b, !arg_given(args, SOFTCAP) || arg_above(args, SOFTCAP, 0), "softcap must be positive");

  DType compute = dtype_compute(val_dtype(query));
  p.query = v_split(b, query, 1, SHAPE(size_const(b, key_heads), size_const(b, heads / key_heads)));
  Val output = v_full(b, val_dtype(query), shape_with(val_shape(p.query), 3, val_size(b, p.values, 3)), 0);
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
     .schema = "(Tensor query, Tensor key_cache, Tensor value_cache, Tensor page_table, Tensor query_starts, "
               "Tensor lengths, float? scale, int? window, float? softcap) -> Tensor"},
    {0},
};
