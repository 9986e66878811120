"""What `verify` takes and gives. The names, the values and the layout of the text are TorchTPU's."""

import dataclasses
import enum
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import systolic
from systolic._runtime.chips import TpuVersion

_LIBRARIES = tuple(f"{Path(each.__file__ or '').parent}/" for each in (torch, systolic))


class _Lowercase(enum.Enum):
    """A member's value is its name, in lower case."""

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower()


class VerificationMode(_Lowercase):
    """`STATIC` leaves out the check of a gradient."""

    FULL = enum.auto()
    STATIC = enum.auto()


class Severity(_Lowercase):
    """Only an error fails a report."""

    ERROR = enum.auto()
    WARNING = enum.auto()
    INFO = enum.auto()


class Phase(_Lowercase):
    """What is checked: an op's declaration, its form for a TPU, a program, a gradient, or a kernel's accesses."""

    CONTRACTS = enum.auto()
    LOWERING = enum.auto()
    FX_GRAPH = enum.auto()
    AUTOGRAD = enum.auto()
    MODEL_CHECK = enum.auto()


class FindingCategory(_Lowercase):
    """What the verifier can find, by the phase that finds it.

    CONTRACTS checks an op's declaration, for ZERO_OUTPUT_SILENT_SKIP, PARTITION_SPEC_MISMATCH, FAKE_KERNEL_MISMATCH,
    ALIASED_DONOR_INPUTS and DONATED_PARAMETER. FX_GRAPH traces a program on fake tensors, for the last two and
    USE_AFTER_DONATE. LOWERING gives LOWERING_FAILURE if JAX cannot lower the op for `options.tpu_version`.

    MODEL_CHECK runs kernels in Pallas's TPU interpreter, on two or three schedules. It finds:

    - DATA_RACE, with its cause if that is CONCURRENT_DMA_SEM_SHARING, UNTHROTTLED_REMOTE_OVERWRITE or
      PARALLEL_GRID_CONFLICT.
    - SEMAPHORE_DEADLOCK, SEMAPHORE_NONZERO_EXIT, OUT_OF_BOUNDS_ACCESS and INVALID_DEVICE_ID.
    - UNWRITTEN_OUTPUT, for any result that uninitialized memory reaches.
    - HARDWARE_CONSTRAINT_VIOLATION, such as buffers beyond VMEM or `vmem_limit_bytes`. The count leaves out the
      compiler's temporaries and its default limit.
    - LOW_PRECISION_ACCUMULATION, which is a warning.

    AUTOGRAD gives AUTOGRAD_PARITY_MISMATCH if the registered gradient is 5% or more from finite differences.

    VERIFICATION_INCOMPLETE is a warning. It is given for accesses that depend on data, which are checked only for the
    example's, for a run that was cut short, for what the interpreter lacks, and for the gradient of an op over a mesh.
    """

    USE_AFTER_DONATE = enum.auto()
    ALIASED_DONOR_INPUTS = enum.auto()
    DONATED_PARAMETER = enum.auto()
    ZERO_OUTPUT_SILENT_SKIP = enum.auto()
    PARTITION_SPEC_MISMATCH = enum.auto()
    FAKE_KERNEL_MISMATCH = enum.auto()
    AUTOGRAD_PARITY_MISMATCH = enum.auto()
    LOWERING_FAILURE = enum.auto()
    DATA_RACE = enum.auto()
    CONCURRENT_DMA_SEM_SHARING = enum.auto()
    UNTHROTTLED_REMOTE_OVERWRITE = enum.auto()
    PARALLEL_GRID_CONFLICT = enum.auto()
    SEMAPHORE_DEADLOCK = enum.auto()
    SEMAPHORE_NONZERO_EXIT = enum.auto()
    UNWRITTEN_OUTPUT = enum.auto()
    OUT_OF_BOUNDS_ACCESS = enum.auto()
    INVALID_DEVICE_ID = enum.auto()
    HARDWARE_CONSTRAINT_VIOLATION = enum.auto()
    LOW_PRECISION_ACCUMULATION = enum.auto()
    VERIFICATION_INCOMPLETE = enum.auto()


@dataclasses.dataclass(frozen=True)
class VerificationOptions:
    """A run of a kernel is cut short, and reported as incomplete, only once it is past both of the limits."""

    check_autograd: bool = True
    max_unrolled_iterations: int = 32
    """Of a grid or a loop, on all devices together."""
    solver_timeout_seconds: float = 5.0
    tpu_version: TpuVersion | None = None
    """By default, the one that `jax_op` traces for."""

    def __post_init__(self) -> None:
        for name, kinds, wanted in (
            ("check_autograd", (bool,), "a bool"),
            ("max_unrolled_iterations", (int,), "an int"),
            ("solver_timeout_seconds", (int, float), "a number"),
            ("tpu_version", (TpuVersion, type(None)), "a torch.tpu.TpuVersion or None"),
        ):
            value = getattr(self, name)
            if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
                raise TypeError(f"{name} must be {wanted}, but got {value!r}")
            if int in kinds and not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, but got {value!r}")


@dataclasses.dataclass(frozen=True)
class CounterexampleStep:
    """One event of the run in which a fault showed."""

    timestamp: int
    device_id: int
    core_id: int
    actor: str
    operation: str
    detail: str
    source_location: str | None = None


@dataclasses.dataclass(frozen=True)
class VerificationFinding:
    """A fault, a doubt, or something that was not checked."""

    category: FindingCategory
    severity: Severity
    phase: Phase | None
    message: str
    op_name: str | None = None
    source_location: str | None = None
    counterexample: tuple[CounterexampleStep, ...] = ()

    def format(self) -> str:
        """A line, and one more for each step of its counterexample."""
        head = f"[{self.severity.name}]{_framed(' ({})', self.phase and self.phase.value)} {self.category.value}"
        text = f"{head}{_framed(' in {}', self.op_name)}{_framed(' @ {}', self.source_location)}: {self.message}"
        steps = (
            f"\n    t={step.timestamp:02} [dev={step.device_id}, core={step.core_id}, {step.actor}] "
            f"{step.operation}: {step.detail}{_framed(' ({})', step.source_location)}"
            for step in self.counterexample
        )
        return text + _framed("\n  Counterexample schedule:{}", "".join(steps))


@dataclasses.dataclass(frozen=True)
class VerificationReport:
    """It is true if it has passed."""

    findings: tuple[VerificationFinding, ...] = ()
    checked_phases: tuple[Phase, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether it has no error. It may still be incomplete."""
        return not self.findings_by_severity(Severity.ERROR)

    def findings_by_category(self, category: FindingCategory) -> tuple[VerificationFinding, ...]:
        """In the order in which they were found."""
        return tuple(filter(lambda each: each.category is category, self.findings))

    def findings_by_severity(self, severity: Severity) -> tuple[VerificationFinding, ...]:
        """In the order in which they were found."""
        return tuple(filter(lambda each: each.severity is severity, self.findings))

    def summary(self) -> str:
        """The verdict, and then each finding."""
        return self._text("PASSED" if self.passed else "FAILED")

    def raise_for_errors(self, *, fail_on_incomplete: bool = False) -> None:
        """Raises VerificationError unless it has passed, and with that option also if something was not checked."""
        is_incomplete = bool(self.findings_by_category(FindingCategory.VERIFICATION_INCOMPLETE))
        if not self.passed or (fail_on_incomplete and is_incomplete):
            raise VerificationError(self)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.summary()

    def _text(self, verdict: str) -> str:
        counts = {severity: len(self.findings_by_severity(severity)) for severity in Severity}
        tally = [f"{count} {each.value}(s)" for each, count in counts.items() if count or each is not Severity.INFO]
        phases = ", ".join(each.value for each in self.checked_phases) or "none"
        head = f"Verification {verdict} (phases: {phases}; {', '.join(tally)})"
        return "\n".join([head, *(each.format() for each in self.findings)])


class VerificationError(AssertionError):
    """Its `report` has failed, or is incomplete."""

    def __init__(self, report: VerificationReport) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return self.report._text("INCOMPLETE" if self.report.passed else "FAILED")


_WARNINGS = (FindingCategory.LOW_PRECISION_ACCUMULATION, FindingCategory.VERIFICATION_INCOMPLETE)


class Findings:
    """Collects a report. It keeps the first finding of each kind at a line, since a loop repeats its faults."""

    def __init__(self) -> None:
        self._found: dict[tuple[Any, ...], VerificationFinding] = {}
        self._phases: list[Phase] = []
        self._op_name: str | None = None
        self.error_count = 0
        """With the repeats."""

    def begin(self, phase: Phase, op_name: str | None) -> None:
        """What is added from now on belongs to these."""
        self._phases.append(phase)
        self._op_name = op_name

    def add(
        self,
        category: FindingCategory,
        message: str,
        location: str | None = None,
        steps: Iterable[CounterexampleStep] = (),
    ) -> None:
        """The category decides the severity."""
        severity = Severity.WARNING if category in _WARNINGS else Severity.ERROR
        self.error_count += severity is Severity.ERROR
        finding = VerificationFinding(category, severity, self._phases[-1], message, self._op_name, location, (*steps,))
        is_repeatable = location and category is not FindingCategory.VERIFICATION_INCOMPLETE
        self._found.setdefault((category, self._op_name, location if is_repeatable else message), finding)

    def skip(self, message: str, location: str | None = None) -> None:
        """Notes what was not checked."""
        self.add(FindingCategory.VERIFICATION_INCOMPLETE, message, location)

    def report(self) -> VerificationReport:
        """All so far."""
        return VerificationReport(tuple(self._found.values()), tuple(dict.fromkeys(self._phases)))


def users_line(frames: Iterable[tuple[str, int | None]]) -> str | None:
    """The first of these files and lines that is neither ours nor PyTorch's."""
    return next((f"{name}:{line}" for name, line in frames if not name.startswith(_LIBRARIES)), None)


def _framed(frame: str, text: str | None) -> str:
    return frame.format(text) if text else ""
