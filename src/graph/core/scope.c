#include "graph/core/scope.h"

const char *cut_reason_name(CutReason reason) {
  static const char *const names[] = {
      [CUT_EACH_OP] = "strict_mode",
      [CUT_DEBUG] = "debug_mode",
      [CUT_TRANSFER] = ".cpu()",
      [CUT_SCALAR] = "item()",
      [CUT_SYNCHRONIZE] = "synchronize()",
      [CUT_BACKWARD] = "autograd_post_backward",
      [CUT_OPTIMIZER] = "optimizer_step",
      [CUT_REPEAT] = "repeated_op_heuristic",
      [CUT_TOO_MANY_OPS] = "pending_op_limit",
      [CUT_TOO_MANY_BYTES] = "pending_byte_limit",
      [CUT_RECORDING] = "compile_mode_execution",
      [CUT_QUICK_START] = "quick_start",
      [CUT_AFTER_FAILURE] = "after_failure",
      [CUT_COLLECTIVE] = "collective",
      [CUT_SPMD] = "spmd_safe",
      [CUT_RESIZE] = "resize_()",
      [CUT_JOIN] = "join_in_pieces",
      [CUT_LAYOUT] = "weight_layout",
  };
  return names[reason];
}
