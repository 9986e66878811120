#include "graph/shards.h"

#include "graph/group.h"

static bool is_size_of_a_group(const Block *block, int64_t parts) {
  for (int i = 0; parts && i < block->numbers.count; i++) {
    const Group *group =
        block->numbers.items[i].role == NUMBER_GROUP ? group_find(block->numbers.items[i].integer) : NULL;
    if (group && group->settings.replicas.size == parts) return true;
  }
  return false;
}

const Generality *shards_generalize(const Subgraph *subgraph) {
  static VECTOR(bool) varies, is_unsteady;
  static VECTOR(int) leaders;
  static Generality generality;
  varies.count = is_unsteady.count = leaders.count = 0;
  const Block *block = &subgraph->block;
  bool any_varies = false;
  for (int p = 0; p < block->plans.count; p++) {
    const Plan *plan = block->plans.items[p];
    for (int s = 0; s < plan->slot_count; s++) {
      VECTOR_PUSH(varies, is_size_of_a_group(block, plan->slots[s].parts));
      VECTOR_PUSH(leaders, -1);
      any_varies |= varies.items[varies.count - 1];
    }
  }
  for (int i = 0; i < subgraph->inputs.count; i++)
    for (int d = 0; d < subgraph->inputs.items[i]->form->rank; d++) VECTOR_PUSH(is_unsteady, false);
  generality = (Generality){varies.items, is_unsteady.items, leaders.items};
  return any_varies ? &generality : NULL;
}
