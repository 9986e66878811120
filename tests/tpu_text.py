"""Programs in their form for a TPU. JAX can verify them, and run those that hold no custom call."""

import contextlib

import jax
import numpy as np
import torch
from jax.extend.backend import get_backend, get_compile_options
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo
from jaxlib.mlir.passmanager import PassManager
from torch.utils._pytree import tree_leaves

from systolic import _C


def text_for(target, function, *inputs):
    recorded = _C.Recorded(lambda each: tree_leaves(function(*each)), [each.to("meta") for each in inputs])
    return recorded.stablehlo(_C.PRINT_FOR_TPU, target)


@contextlib.contextmanager
def parsed(text):
    """Parsing verifies it too."""
    with mlir.make_ir_context(), ir.Location.unknown():
        yield ir.Module.parse(text)


def custom_calls(text):
    """Each one's attributes as text, with its `operands` and `results` as lists of types."""
    with parsed(text) as module:
        return [
            {name: getattr(op.attributes[name], "value", None) or str(op.attributes[name]) for name in op.attributes}
            | {side: [str(each.type) for each in getattr(op, side)] for side in ("operands", "results")}
            for op in module.body.operations[0].body.blocks[0].operations
            if op.operation.name == "stablehlo.custom_call"
        ]


def run_with_jax(text, *inputs, function="main"):
    """Gives float32 results. The CPU backend has no ragged product, so StableHLO's own definition stands in for it."""
    stablehlo.register_stablehlo_passes()
    with parsed(text) as module:
        PassManager.parse("builtin.module(func.func(chlo-legalize-to-stablehlo))").run(module.operation)
        callee = ir.SymbolTable(module.operation)[function]
        for other in list(module.body.operations):
            if other != callee:
                other.erase()
        # A caller of its own can unpack a tuple, which a program cannot return.
        callee.sym_name = ir.StringAttr.get("callee")
        with ir.InsertionPoint(module.body):
            main = func.FuncOp("main", ([], []))
        with ir.InsertionPoint(main.add_entry_block()):
            constants = [mlir.ir_constant(np.asarray(jax.numpy.from_dlpack(each.contiguous()))) for each in inputs]
            results = list(func.CallOp(callee, constants).results)
            if isinstance(results[0].type, ir.TupleType):
                results = [stablehlo.get_tuple_element(results[0], i) for i in range(results[0].type.num_types)]
            func.ReturnOp(results)
        main.function_type = ir.TypeAttr.get(ir.FunctionType.get([], [each.type for each in results]))
        backend = get_backend("cpu")
        program = backend.compile_and_load(str(module), backend.devices()[:1], get_compile_options(1, 1))
    return [torch.tensor(np.asarray(each).astype(np.float32)) for each in program.execute([])]
