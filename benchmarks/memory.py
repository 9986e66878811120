"""A process's peak memory, which on the host runtime includes the programs' temporaries.

It is read from the resident pages, so memory that malloc keeps blurs it.
"""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def added_bytes(work: Callable[[], object]) -> int:
    """The most that was resident during the work, beyond what was before it."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
