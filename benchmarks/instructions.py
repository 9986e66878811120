"""Counts the instructions that one small op takes on the calling thread, which a busy machine does not disturb.

It needs Valgrind, so it runs only by itself: `python -m benchmarks.instructions`.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

CHAINS = 5
CASES = [(mode, setting) for mode in ("DEFER_NEVER", "DEFER_AND_FUSE") for setting in ("off", "named_scope", "profile")]


def control(*arguments: str) -> None:
    subprocess.run(["callgrind_control", *arguments, str(os.getpid())], check=True, capture_output=True)


def work() -> None:
    """Leaves a dump for each case."""
    import torch

    from benchmarks.small_op import SIZE, chain

    step = torch.ones(SIZE).to("tpu")
    settings = {
        "off": contextlib.nullcontext,
        "named_scope": lambda: torch.tpu.profiler.named_scope("chain"),
        "profile": torch.profiler.profile,
    }
    for mode, setting in CASES:
        with torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]), settings[setting]():
            for _ in range(CHAINS):
                chain(step).cpu()
            control("--instr=on")
            for _ in range(CHAINS):
                chain(step).cpu()
            control("--dump")
            control("--instr=off")


def own_costs(dump: Path) -> dict[str, int]:
    """By function, without its callees. The dump's own total is wrong once instrumentation has been switched."""
    dump.write_text(re.sub(r"(?m)^(summary|totals):.*\n", "", dump.read_text()))
    command = ["callgrind_annotate", "--threshold=100", "--auto=no", "--show-percs=no", dump]
    table = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rows = re.findall(r"^ *([\d,]+) +(\S*:.*)$", table, re.MULTILINE)
    return {name: int(count.replace(",", "")) for count, name in rows}


def main() -> None:
    from benchmarks.small_op import CHAIN

    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--tool=callgrind",
            "--instr-atstart=no",
            "--separate-threads=yes",
            f"--callgrind-out-file={folder}/out",
        ]
        subprocess.run(["valgrind", "-q", *options, sys.executable, "-m", __spec__.name, "work"], check=True)
        for number, case in enumerate(CASES, 1):
            costs = own_costs(Path(f"{folder}/out.{number}-01"))
            own = sum(count for name, count in costs.items() if re.search(r":(timeline_|subgraph_open_span)", name))
            total, own = (count / (CHAIN * CHAINS) for count in (sum(costs.values()), own))
            print(
                f"{', '.join(case):28} {total:8.0f} instructions an op, {own:5.1f} of them in the timeline's functions"
            )


if __name__ == "__main__":
    work() if sys.argv[1:] == ["work"] else main()
