#include "graph/compile/orders.h"

// A smaller matrix stays in a cache, in whatever order it is read.
enum { LEAST_PARAMETER_BYTES = 16 << 10, LEAST_OTHER_BYTES = 256 << 10, LAUNCHES_BEFORE_A_MOVE = 64 };
// A parameter that is loaded again may move again, but not one that every step copies from elsewhere.
enum { MOST_PARAMETER_MOVES = 3 };
enum { MOST_CACHED = 4096 };

void order_cache_clear(OrderCache *cache) {
  map_destroy(&cache->wanted, free);
  VECTOR_FREE(cache->movable);
  *cache = (OrderCache){0};
}

static bool may_move(Value *value) {
  OrderHistory *history = &value->order;
  const PaddedShape *shape = value->shape;
  if (history->is_pinned || !shape || shape->rank < 2 || shape->bytes < LEAST_PARAMETER_BYTES) return false;
  if (shape->is_padded || value->failure) return false;
  if (history->is_parameter && history->moves < MOST_PARAMETER_MOVES) return true;
  history->launches += history->launches < LAUNCHES_BEFORE_A_MOVE;
  return history->launches == LAUNCHES_BEFORE_A_MOVE && (history->is_parameter || shape->bytes >= LEAST_OTHER_BYTES);
}

static const WantedOrder *wanted_of_movable(OrderCache *cache, const Subgraph *subgraph, Target target) {
  Hasher hasher = {0};
  hash_fingerprint(&hasher, subgraph->structure);
  for (int i = 0; i < cache->movable.count; i++) {
    hash_int(&hasher, cache->movable.items[i]);
    hash_word(&hasher, subgraph->inputs.items[cache->movable.items[i]]->shape->pattern.low);
  }
  Fingerprint key = hash_finish(&hasher);
  WantedOrder *wanted = map_get(&cache->wanted, key);
  if (wanted) return wanted;
  if (cache->wanted.count == MOST_CACHED) {
    map_destroy(&cache->wanted, free);
    cache->wanted = (Map){0};
  }
  wanted = mem_alloc((size_t)cache->movable.count * sizeof *wanted);
  program_wanted_orders(subgraph, target, cache->movable.count, cache->movable.items, wanted);
  map_put(&cache->wanted, key, wanted);
  return wanted;
}

void orders_choose_moves(OrderCache *cache, const Subgraph *subgraph, Target target, Moves *moves) {
  cache->movable.count = 0;
  for (int i = 0; i < subgraph->inputs.count; i++) {
    if (subgraph->inputs.items[i]->failure) return;
    if (may_move(subgraph->inputs.items[i])) VECTOR_PUSH(cache->movable, i);
  }
  if (!cache->movable.count) return;
  const WantedOrder *wanted = wanted_of_movable(cache, subgraph, target);
  for (int i = 0; i < cache->movable.count; i++) {
    Value *value = subgraph->inputs.items[cache->movable.items[i]];
    bool is_permuted = value->shape->is_permuted;
    // A weight that has been moved for a product moves back for a lookup, as one that is tied to an embedding must.
    if (!wanted[i].reader || (is_permuted && wanted[i].reader != READER_LOOKUP)) continue;
    value->order.is_pinned = wanted[i].is_row_major || wanted[i].reader == READER_LOOKUP;
    if (is_permuted != wanted[i].is_row_major) continue;
    value->holds++;
    VECTOR_PUSH(*moves, (Move){value, wanted[i]});
  }
}
