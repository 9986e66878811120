"""Runs commands side by side until a deadline, and gives the machine to one at a time for its timing."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

WAITING, RUNNING, PASSED, FAILED, TIMED_OUT, NOT_RUN = "waiting", "running", "passed", "FAILED", "TIMED OUT", "NOT RUN"
_POLL_SECONDS = 0.05
# For the kernels that paused processes have already queued.
_DRAIN_SECONDS = 0.2
_MOST_SECONDS_ALONE = 60


@dataclasses.dataclass(eq=False)
class Job:
    """One command, with its files beside `stem`.

    To be timed, it creates `ready` and reads a line. Every other job is then paused until it has written `result`.
    """

    name: str
    command: Sequence[str]
    stem: Path
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    cores: int = 1
    after: "Job | None" = None
    """One that must pass first."""
    state: str = WAITING
    seconds: float = 0.0
    _process: subprocess.Popen[bytes] | None = None
    _began: float = 0.0

    @property
    def log(self) -> Path:
        return self.stem.with_suffix(".log")

    @property
    def ready(self) -> Path:
        return self.stem.with_suffix(".ready")

    @property
    def result(self) -> Path:
        return self.stem.with_suffix(".json")

    def copy_files(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, (self.log, self.result)):
            shutil.copy(path, folder)

    def start(self) -> None:
        self._began, self.state = time.monotonic(), RUNNING
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(
                self.command,
                env=os.environ | self.variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        if self.state == RUNNING and self._process.poll() is not None:
            self.end(FAILED if self._process.returncode else PASSED)
        return self.state != RUNNING

    def end(self, state: str) -> None:
        self.state, self.seconds = state, time.monotonic() - self._began
        self.signal(signal.SIGKILL)
        if (status := self._process.wait()) < 0 and state == FAILED:
            with self.log.open("a") as log:
                print(f"\nIt was ended by signal {-status}.", file=log)

    def signal(self, number: int) -> None:
        """To the job and all that it has started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def time_alone(self, deadline: float) -> None:
        self.ready.unlink()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")
        deadline = min(deadline, time.monotonic() + _MOST_SECONDS_ALONE)
        while not self.result.exists() and not self.has_ended():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                self.end(TIMED_OUT)


def run(jobs: Sequence[Job], cores: int, deadline: float, on_change: Callable[[], None]) -> None:
    """Starts them in order, as cores come free. However this ends, no job is left running or waiting."""
    try:
        while time.monotonic() < deadline and any(job.state in (WAITING, RUNNING) for job in jobs):
            before = [job.state for job in jobs]
            running = [job for job in jobs if job.state == RUNNING and not job.has_ended()]
            if ready := next((job for job in running if job.ready.exists()), None):
                with _paused([job for job in running if job is not ready]):
                    ready.time_alone(deadline)
            _start_what_fits(jobs, cores)
            if before != [job.state for job in jobs]:
                on_change()
            time.sleep(_POLL_SECONDS)
    finally:
        for job in jobs:
            if job.state == WAITING:
                job.state = NOT_RUN
            elif not job.has_ended():
                job.end(TIMED_OUT)
        on_change()


def _start_what_fits(jobs: Sequence[Job], cores: int) -> None:
    free = cores - sum(job.cores for job in jobs if job.state == RUNNING)
    for job in jobs:
        earlier = job.after.state if job.after else PASSED
        if job.state != WAITING or earlier in (WAITING, RUNNING):
            continue
        if earlier != PASSED:
            job.state = NOT_RUN
        elif free > 0:
            job.start()
            free -= job.cores


@contextlib.contextmanager
def _paused(jobs: Sequence[Job]) -> Iterator[None]:
    for job in jobs:
        job.signal(signal.SIGSTOP)
    try:
        time.sleep(_DRAIN_SECONDS)
        yield
    finally:
        for job in jobs:
            job.signal(signal.SIGCONT)
