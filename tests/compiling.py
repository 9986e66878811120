"""A small job in a process of its own, for the tests of what gets compiled and what does not."""

import json
from typing import NamedTuple

from tests.support import run_python

JOB = """
import json, time, torch
start = time.monotonic()
for size in range(3, 3 + {sizes}):
    assert (torch.ones([size] * (size - 2), device="tpu") + 1).cpu().flatten().tolist() == [2] * size ** (size - 2)
print(json.dumps([torch.tpu.stats(), time.monotonic() - start]))
"""


class Outcome(NamedTuple):
    stats: dict
    seconds: float
    warnings: list[str]


def run_job(cache_directory, *, sizes=1, **env):
    """Each of the sizes has another rank, so that they cannot share a program."""
    cleared = dict.fromkeys(
        ["TORCH_TPU_CHECK_TARGET", "TORCH_TPU_TIER2_COMPILATION_CACHE", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"]
    )
    result = run_python(JOB.format(sizes=sizes), {**cleared, "TORCH_TPU_CACHE_DIR": cache_directory, **env})
    lines = result.stderr.splitlines()
    warnings = [line for line in lines if line.startswith("systolic: warning: ")]
    # The only other line is the one that names the runtime.
    assert len(lines) - len(warnings) <= 1, result.stderr
    return Outcome(*json.loads(result.stdout), warnings)
