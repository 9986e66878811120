"""Checks the body of `sparse_map_row` against its arguments, and hands it to the core. JAX's MLIR reads it."""

import functools
import hashlib
import itertools
from collections.abc import Sequence

import torch

try:
    from jax.interpreters import mlir
except ImportError as error:
    raise ImportError("sparse_map_row needs JAX to read its body: pip install 'systolic[pallas]'") from error
import jax
from jaxlib.mlir import ir

from systolic import _C
from systolic.tpu.pallas import _lowering
from systolic.tpu.pallas._lowering import ArrayType

_COUNT = ArrayType((), torch.int32)


def define(
    body: str,
    tensors: Sequence[torch.Tensor],
    lengths: Sequence[int],
    dense: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    *,
    longest: int,
    shaping: int,
) -> str:
    """Returns its name in the core. The results have the rows of the matrix whose index is `shaping`."""
    if sum(lengths) != len(tensors) or min(lengths) < 2:
        raise ValueError(f"csr_lengths must each be at least 2, and sum to the {len(tensors)} tensors; got {lengths}")
    if not 0 <= shaping < len(lengths) or longest < 1:
        raise ValueError("result_row_pointer_op_index must name a matrix, and max_non_zeroes_per_row must be positive")
    remaining = iter(tensors)
    matrices = [list(itertools.islice(remaining, length)) for length in lengths]

    def row_of(matrix: Sequence[torch.Tensor], entry_count: Sequence[int], name: str) -> list[ArrayType]:
        pointers, *entries = matrix
        if pointers.dim() != 1 or (pointers.shape, pointers.dtype) != (tensors[0].shape, torch.int32):
            raise ValueError(f"{name} must start with int32 row pointers, a vector that is as long as the others")
        if not entry_count or any(each.shape[:1] != entry_count for each in entries):
            raise ValueError(f"the entries of {name} must have one length, but are {[list(x.shape) for x in entries]}")
        return [ArrayType((longest, *each.shape[1:]), each.dtype) for each in entries]

    parameters = [_COUNT]
    for matrix in matrices:
        parameters += [_COUNT, *row_of(matrix, matrix[1].shape[:1], "each matrix")]
    parameters += [ArrayType(tuple(each.shape), each.dtype) for each in dense]
    if len(outputs) < 2:
        raise ValueError("dummy_outputs must be row pointers, and then a tensor for each of the body's results")
    return _define(body, tuple(parameters), tuple(row_of(outputs, matrices[shaping][1].shape[:1], "dummy_outputs")))


@functools.lru_cache(1024)
def _define(body: str, parameters: tuple[ArrayType, ...], results: tuple[ArrayType, ...]) -> str:
    with mlir.make_ir_context(), ir.Location.unknown():
        try:
            main = ir.SymbolTable(ir.Module.parse(body).operation)["main"]
            found = ir.TypeAttr(main.attributes["function_type"]).value
        except (ir.MLIRError, KeyError) as error:
            raise ValueError(f"body_mlir must be a StableHLO module with a function @main: {error}") from None
        wanted = ir.FunctionType.get(_mlir_types(parameters), _mlir_types(results))
        if found != wanted:
            raise ValueError(f"for these arguments the body must have the type {wanted}, but it has {found}")
    functions = _lowering._private_functions(body)
    name = "body_" + hashlib.blake2b(functions.encode(), digest_size=16).hexdigest()
    functions = functions.replace(_lowering._UNNAMED, name)
    examples = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in results]
    _C.define_kernel(name, functions, "", functions, "", examples)
    return name


def _mlir_types(types: Sequence[ArrayType]) -> list[ir.Type]:
    return [
        ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(jax.numpy.dtype(str(dtype).removeprefix("torch."))))
        for shape, dtype in types
    ]
