#include "ops/table.h"

#include "base/memory.h"

#define FAMILY(name) extern const OpDef name##_ops[];
#include "ops/families.def"
#undef FAMILY

static const OpDef *const families[] = {
#define FAMILY(name) name##_ops,
#include "ops/families.def"
};

const OpDef *op_table_row(int index) {
  for (int family = 0; family < COUNT_OF(families); family++)
    for (const OpDef *row = families[family]; row->name; row++)
      if (index-- == 0) return row;
  return NULL;
}
