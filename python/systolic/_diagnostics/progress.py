"""Shows a terminal that a long wait is a compile."""

import sys

from systolic._base.dynamo import hide_from_dynamo

_PATIENCE_SECONDS = 2.0
_CLEAR_LINE = "\r\x1b[K"

_is_showing = False


@hide_from_dynamo
def on_wait(seconds: float, is_compiling: bool) -> None:
    """Called by the core ten times a second during a wait, and with a negative time after it."""
    global _is_showing
    shows = is_compiling and seconds >= _PATIENCE_SECONDS and sys.stderr is not None and sys.stderr.isatty()
    if shows or _is_showing:
        sys.stderr.write(_CLEAR_LINE + (f"Systolic: waiting for XLA to compile, {seconds:.0f} s" if shows else ""))
        sys.stderr.flush()
    _is_showing = shows
