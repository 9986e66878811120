// contract.h: what the runtime tells the products in v.h, once, before anything is lowered.
#pragma once

#include <stdbool.h>

// Whether bf16 operands must be given to XLA as f32.
void products_widen_bf16(bool widens);
