#include "graph/subgraph.h"

#include "base/text.h"

static int64_t last_mark;

static int by_sequence(const void *x, const void *y) {
  int64_t first = (*(Node *const *)x)->sequence, second = (*(Node *const *)y)->sequence;
  return (first > second) - (first < second);
}

static void add_producers(int count, Value *const *values, int64_t recorder, NodeVector *nodes) {
  for (int i = 0; i < count; i++) {
    Node *node = values[i]->node;
    if (!node || node->recorder != recorder || node->mark == last_mark) continue;
    node->mark = last_mark;
    VECTOR_PUSH(*nodes, node);
  }
}

void nodes_needed_for(int count, Value *const *values, int64_t recorder, NodeVector *nodes) {
  last_mark++;
  add_producers(count, values, recorder, nodes);
  for (int i = 0; i < nodes->count; i++)
    add_producers(nodes->items[i]->plan->input_count, nodes->items[i]->inputs, recorder, nodes);
  if (nodes->count > 1) qsort(nodes->items, (size_t)nodes->count, sizeof(Node *), by_sequence);
}

static void enrol(const Subgraph *subgraph, Value *value, int index) {
  value->mark = subgraph->mark;
  value->index = index;
  value->uses = 0;
}

static int operand_for(Subgraph *subgraph, Value *value) {
  if (value->mark != subgraph->mark) {
    enrol(subgraph, value, -1 - subgraph->inputs.count);
    VECTOR_PUSH(subgraph->inputs, value);
  }
  return value->index;
}

void subgraph_fill(Subgraph *subgraph, int input_count, Value *const *inputs, const NodeVector *nodes) {
  subgraph->plans.count = subgraph->operands.count = subgraph->numbers.count = subgraph->outputs.count = 0;
  subgraph->inputs.count = subgraph->donated.count = subgraph->result_count = 0;
  subgraph->mark = ++last_mark;
  for (int i = 0; i < input_count; i++) operand_for(subgraph, inputs[i]);
  for (int n = 0; n < nodes->count; n++) {
    const Node *node = nodes->items[n];
    VECTOR_PUSH(subgraph->plans, node->plan);
    for (int i = 0; i < node->plan->input_count; i++) {
      int operand = operand_for(subgraph, node->inputs[i]);
      VECTOR_PUSH(subgraph->operands, operand);
      node->inputs[i]->uses++;
    }
    for (int i = 0; i < node->plan->number_count; i++) VECTOR_PUSH(subgraph->numbers, node->numbers[i]);
    for (int i = 0; i < node->plan->result_count; i++, subgraph->result_count++)
      if (node->results[i]) enrol(subgraph, node->results[i], subgraph->result_count);
  }
}

void subgraph_add_output(Subgraph *subgraph, Value *value) {
  int operand = operand_for(subgraph, value);
  VECTOR_PUSH(subgraph->outputs, operand);
}

void subgraph_seal(Subgraph *subgraph, bool donates) {
  Fingerprint hash = {0};
  hash_int(&hash, subgraph->plans.count | (int64_t)subgraph->outputs.count << 32);
  for (int i = 0; i < subgraph->plans.count; i++) hash_fingerprint(&hash, subgraph->plans.items[i]->structure);
  for (int i = 0; i < subgraph->operands.count; i++) hash_int(&hash, subgraph->operands.items[i]);
  for (int i = 0; i < subgraph->outputs.count; i++) hash_int(&hash, subgraph->outputs.items[i]);
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const Value *input = subgraph->inputs.items[i];
    bool donated = donates && input->is_overwritten && input->references == input->uses;
    VECTOR_PUSH(subgraph->donated, donated);
    hash_int(&hash, input->form ? input->form->dtype | input->form->rank << 8 | donated << 16 : DTYPE_NONE);
  }
  subgraph->structure = hash;
}

void subgraph_destroy(Subgraph *subgraph) {
  VECTOR_FREE(subgraph->plans);
  VECTOR_FREE(subgraph->operands);
  VECTOR_FREE(subgraph->numbers);
  VECTOR_FREE(subgraph->outputs);
  VECTOR_FREE(subgraph->inputs);
  VECTOR_FREE(subgraph->donated);
}

void subgraph_symbols(const Subgraph *subgraph, IntVector *symbols) {
  symbols->count = 0;
  for (int i = 0; i < subgraph->inputs.count; i++) {
    const Form *form = subgraph->inputs.items[i]->form;
    for (int f = 0; form->is_padded && f < form->factor_count; f++)
      if (form->factors[f].is_padded) VECTOR_PUSH(*symbols, form->factors[f].size);
  }
  for (int i = 0; i < subgraph->plans.count; i++) {
    const Plan *plan = subgraph->plans.items[i];
    for (int s = 0; s < plan->slot_count; s++) VECTOR_PUSH(*symbols, plan->slots[s].value);
  }
}

static void describe_form(const Form *form, Text *text) {
  text_format(text, "%s[", dtype_name(form->dtype));
  for (int f = 0; f < form->factor_count; f++) {
    const Factor *factor = &form->factors[f];
    if (f) text_append(text, factor->dim == factor[-1].dim ? "*" : ", ");
    if (factor->is_padded) text_append(text, "<=");
    text_append_int(text, factor->extent);
  }
  text_append(text, form->is_permuted ? "] in another layout" : "]");
}

char *subgraph_describe(const Subgraph *subgraph) {
  Text text = {0};
  for (int i = 0; i < subgraph->plans.count; i++) {
    text_append(&text, "op ");
    plan_describe(subgraph->plans.items[i], &text);
    text_append(&text, "\n");
  }
  for (int i = 0; i < subgraph->inputs.count; i++) {
    text_append(&text, "buffer ");
    describe_form(subgraph->inputs.items[i]->form, &text);
    text_append(&text, subgraph->donated.items[i] ? ", donated\n" : "\n");
  }
  Fingerprint kept = {0}, wiring = {0};
  for (int i = 0; i < subgraph->outputs.count; i++) hash_int(&kept, subgraph->outputs.items[i]);
  for (int i = 0; i < subgraph->operands.count; i++) hash_int(&wiring, subgraph->operands.items[i]);
  text_format(&text, "outputs %d #%08x\nwiring #%08x\n", subgraph->outputs.count, (unsigned)kept.low,
              (unsigned)wiring.low);
  return text_take(&text);
}

char *subgraph_summarize(const Subgraph *subgraph) {
  enum { MOST_NAMES = 6 };
  Text text = {0};
  for (int i = 0; i < MIN(subgraph->plans.count, MOST_NAMES); i++)
    text_format(&text, "%s%s", i ? ", " : "", subgraph->plans.items[i]->name);
  if (subgraph->plans.count > MOST_NAMES) text_append(&text, ", ...");
  return text_take(&text);
}
