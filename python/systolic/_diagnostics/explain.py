"""Explains each cut, compile and host read."""

import collections
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from systolic import _C
from systolic._base import env
from systolic._base.dynamo import hide_from_dynamo
from systolic._diagnostics import differences, recompiles, source_line, trace_log

_MOST_WATCHED = 4096


@dataclasses.dataclass(frozen=True)
class Entry:
    """One thing that the backend did."""

    kind: Literal["cut", "compile", "read"]
    reason: str
    """What forced the cut or the read, such as "item()"."""
    message: str
    source: source_line.SourceLine
    program: int | None = None
    stablehlo: str | None = None
    """The text of a new program."""

    def __str__(self) -> str:
        return f"{self.kind:<8}{self.source} [{self.reason}] {self.message}"


@dataclasses.dataclass(eq=False)
class Explanation:
    """What happened within `torch.tpu.explain()`, on any thread. Print it."""

    entries: list[Entry] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = collections.Counter(entry.kind for entry in self.entries)
        total = f"{counts['cut']} cuts, {counts['compile']} new programs, {counts['read']} host reads"
        return "\n".join([*map(str, self.entries), total])

    __repr__ = __str__

    def dump(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Writes each new program's StableHLO to a file of its own, and returns the files."""
        return [_dump(entry, Path(directory)) for entry in self.entries if entry.kind == "compile"]


class SharedProgram(NamedTuple):
    """One with collectives, as an error would describe it."""

    source: source_line.SourceLine
    description: _C.ProgramEvent


class _State:
    prints = False
    logs = False
    dump_directory: Path | None = None
    open_explanations: tuple[Explanation, ...] = ()

    @property
    def is_verbose(self) -> bool:
        return self.prints or self.logs or self.dump_directory is not None or bool(self.open_explanations)


_state = _State()
shared_programs: dict[int, SharedProgram] = {}
"""The latest, by number."""


def read_environment() -> None:
    """Called as the runtime starts."""
    _state.prints = env.flag("TORCH_TPU_EXPLAIN", False)
    if directory := env.path("TORCH_TPU_DUMP_DIR"):
        _make_directory(directory, "TORCH_TPU_DUMP_DIR")
        _state.dump_directory = directory
    # PyTorch takes this path as it is written, and would fail only within the first op.
    if given := os.environ.get("TORCH_TRACE"):
        _make_directory(Path(given), "TORCH_TRACE")
        _state.logs = True
    _C.set_verbose(_state.is_verbose)


def _make_directory(directory: Path, variable: str) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{variable} must name a directory that can be written: {error}") from None


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Collects each cut, compile and host read within a `with` block, with its reason and the line that caused it."""
    explanation = Explanation()
    _state.open_explanations += (explanation,)
    _C.set_verbose(True)
    try:
        yield explanation
    finally:
        _state.open_explanations = tuple(other for other in _state.open_explanations if other is not explanation)
        _C.set_verbose(_state.is_verbose)


@hide_from_dynamo
def on_events(events: list[_C.CutEvent | _C.ReadEvent | _C.ProgramEvent]) -> None:
    """Called by the core, on the thread whose work caused the events."""
    source = source_line.current()
    for event in events:
        if isinstance(event, _C.CutEvent):
            message = f"program {event.program}, {_count(event.op_count, 'op')}: {event.summary}"
            _publish(Entry("cut", event.reason, message, source, event.program))
            if _state.logs:
                trace_log.log_cut(event, source)
        elif isinstance(event, _C.ReadEvent):
            _publish(Entry("read", event.reason, _count(event.bytes, "byte"), source))
        else:
            if event.is_shared:
                _note_shared(event, source)
            message, text = _on_program(event, source), event.take_text()
            _publish(Entry("compile", event.reason, message, source, event.number, text))
            if _state.logs and text:
                trace_log.log_program(event, text, message, source)


def _note_shared(event: _C.ProgramEvent, source: source_line.SourceLine) -> None:
    if len(shared_programs) >= _MOST_WATCHED:
        del shared_programs[next(iter(shared_programs))]
    shared_programs[event.number] = SharedProgram(source, event)


def _count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'' if amount == 1 else 's'}"


def _publish(entry: Entry) -> None:
    for explanation in _state.open_explanations:
        explanation.entries.append(entry)
    if _state.prints:
        print(f"Systolic: {entry}", file=sys.stderr)
    if _state.dump_directory and entry.stablehlo:
        _dump(entry, _state.dump_directory)


def _dump(entry: Entry, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"program-{os.getpid()}-{entry.program:05}.mlir"
    path.write_text(entry.stablehlo or "")
    return path


def _on_program(program: _C.ProgramEvent, source: source_line.SourceLine) -> str:
    cause = differences.cause(program) if _state.is_verbose else ""
    recompiles.watch(program, source)
    differences.remember(program)
    return f"program {program.number} ({differences.names(program)}): {cause}"
