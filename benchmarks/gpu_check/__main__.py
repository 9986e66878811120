"""Builds Systolic, tests it on an NVIDIA GPU, and times it there beside JAX and PyTorch. It needs no network.

It runs `doctor --full`, a part of the op and model tests, and the large workloads in each of our modes. Parts run side
by side, and whatever is unfinished at the deadline is ended. The report is rewritten as each part ends, so a kill still
leaves one. Other contenders are paused while one is timed, but their compilers do share the card.
"""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check import jobs, plan, report
from benchmarks.workloads import NAMES

SECONDS_ON_A_GPU, SECONDS_ON_THE_HOST = 460, 1500


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--host", action="store_true", help="use the host runtime and small sizes, and so no GPU")
    add("--report", type=Path, default=plan.ROOT / "build/gpu-check.md", help="default: build/gpu-check.md")
    add("--no-build", action="store_true", help="use python/systolic/_native as it is, such as one from a wheel")
    add("--logs", type=Path, metavar="FOLDER", help="keep each job's whole output and its figures there")
    add(
        "--seconds",
        type=float,
        help=f"for all of it (default: {SECONDS_ON_A_GPU}, or {SECONDS_ON_THE_HOST} with --host)",
    )
    add("--workloads", type=lambda text: text.split(","), default=NAMES, help=f"of {','.join(NAMES)} (default: all)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in NAMES]:
        parser.error(f"no workload is named {unknown[0]}; there are {', '.join(NAMES)}")
    return arguments


def main() -> int:
    arguments, start = parse(), time.monotonic()
    destination = arguments.report.expanduser().resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    logs = arguments.logs and arguments.logs.expanduser().resolve()
    os.chdir(plan.ROOT)
    if not plan.KIT.exists() and (
        lacking := [each for each in plan.KIT_PACKAGES if not importlib.util.find_spec(each)]
    ):
        print(f"This Python lacks {' and '.join(lacking)}. Run `make gpu-kit` with a network, and bring build/gpu-kit.")
    # So that the jobs are ended, and the report is finished.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with tempfile.TemporaryDirectory(prefix="systolic-gpu-check-", ignore_cleanup_errors=True) as folder:
        cores = len(os.sched_getaffinity(0))
        own = plan.make(
            Path(folder), cores, on_host=arguments.host, workloads=arguments.workloads, builds=not arguments.no_build
        )
        announced = set()

        def write_report() -> None:
            destination.write_text(report.text(own, time.monotonic() - start))
            for job in own.jobs:
                if job.state not in (jobs.WAITING, jobs.RUNNING) and job not in announced:
                    announced.add(job)
                    if logs:
                        job.copy_files(logs)
                    print(f"{time.monotonic() - start:4.0f} s  {job.name}: {job.state}", flush=True)

        seconds = arguments.seconds or (SECONDS_ON_THE_HOST if arguments.host else SECONDS_ON_A_GPU)
        jobs.run(own.jobs, cores, start + seconds, write_report)
        problems = report.problems(own)
        print(f"\n{destination.read_text()}\nThis report is in {destination}. Problems: {len(problems)}.")
        return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
