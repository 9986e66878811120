"""When the device is PyTorch's accelerator, which is what libraries choose, and what PyTorch's own defaults follow.

Where no platform was chosen and there is no TPU, that is only from the program's first use of the device, so that a
program that never names it runs as if Systolic were absent. `src/shim/accelerator.cpp` is the other half of this.
"""

from collections.abc import Callable

from systolic import _C
from systolic._base.dynamo import hide_from_dynamo

# These look for an accelerator by asking the outside backend's module whether it is available, whatever its name.
SEARCHING_MODULES = ("torch._utils", "torch.distributed.checkpoint.filesystem")

is_hidden = False
_waiting: list[Callable[[], object]] = []


def hide() -> None:
    """Keeps the device from being the accelerator until its first use."""
    global is_hidden
    _C.hide_accelerator()
    is_hidden = True


def choose() -> None:
    """Makes the device the accelerator, as any op on it does. The runtime is not started."""
    if is_hidden:
        _C.become_accelerator()


def when_chosen(action: Callable[[], object]) -> None:
    """Calls `action` as soon as the device is the accelerator, which may be now or never."""
    if is_hidden:
        _waiting.append(action)
    else:
        action()


@hide_from_dynamo
def on_first_use() -> None:
    """The shim calls this once, after `choose` or an op has made the device the accelerator."""
    global is_hidden
    is_hidden = False
    while _waiting:
        _waiting.pop(0)()
