"""How a buffer lies in device memory. That changes neither a tensor's values nor its strides."""

import contextlib
import dataclasses
from types import TracebackType
from typing import Self

import torch

from systolic import _C

_ELEMENT_SIZES = (0, *(1 << power for power in range(8)))


@dataclasses.dataclass
class TpuLayout:
    """A layout, in XLA's terms. With no tiles and no element size, the plugin chooses those.

    A tensor that has them keeps them through a `copy_` from the host, a SparseCore update, and an op in place that
    reads it (`add_`, but not `zero_`) while no clone shares it. Programs with collectives give row-major results.
    """

    minor_to_major: list[int]
    tiles: list[list[int]] = dataclasses.field(default_factory=list)
    element_size_in_bits: int = 0


class LayoutContext(contextlib.AbstractContextManager["LayoutContext"]):
    """Within a `with` block, copies from the host of tensors of the layout's rank take that layout."""

    def __init__(self, layout: TpuLayout) -> None:
        if not isinstance(layout, TpuLayout):
            raise TypeError(f"expected a torch.tpu.TpuLayout, but got {layout!r}")
        if sorted(layout.minor_to_major) != list(range(len(layout.minor_to_major))):
            raise ValueError(f"minor_to_major must name each dimension once, but got {layout.minor_to_major}")
        if not all(map(_is_tile, layout.tiles)):
            raise ValueError(f"tiles must be lists of positive sizes, such as [[8, 128]], but got {layout.tiles}")
        if layout.element_size_in_bits not in _ELEMENT_SIZES:
            raise ValueError(
                f"element_size_in_bits must be 0 or a power of two up to 128, but got {layout.element_size_in_bits}"
            )
        self._fields = (layout.minor_to_major[::-1], [*map(list, layout.tiles)], layout.element_size_in_bits)

    def __enter__(self) -> Self:
        _C.enter(upload_layout=self._fields)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _C.leave()


def get_device_layout_if_materialized(tensor: torch.Tensor) -> tuple[list[int], list[list[int]], int] | None:
    """The fields of the `TpuLayout` that was asked of the plugin for the tensor's buffer; None while there is none."""
    layout = _C.buffer_layout(tensor)
    return None if layout is None else (layout[1][::-1], *layout[2:])


def _is_tile(tile: object) -> bool:
    return isinstance(tile, list | tuple) and bool(tile) and all(isinstance(n, int) and 0 < n < 2**31 for n in tile)
