"""Runs a driver with a Ray cluster of its own, which talks to nothing but itself."""

import json
import sys
import tempfile
from pathlib import Path

from tests.integrations.isolation import isolated
from tests.ranks import assert_passed, run_together

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A cluster that `ray.init` did not start would still report that its statistics are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Otherwise Ray finds its address by the route to a public name server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Of these, whichever is unset is asked of the cloud's metadata server.
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_NAME": "slice",
    "TPU_TOPOLOGY": "2x2",
    "TPU_WORKER_ID": "0",
}
# Ray's own limits are too short for a small machine that is busy.
_PATIENT = {
    "RAY_raylet_start_wait_time_s": 300,
    "RAY_agent_register_timeout_ms": 300_000,
    "RAY_worker_register_timeout_seconds": 300,
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": 300,
}


def run_privately(arguments, variables, timeout=900):
    """Runs Python with these arguments, for a program that starts Ray. Returns its CompletedProcess."""
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks three clouds' metadata servers where it is, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = variables | PRIVATE | _PATIENT | {"HOME": home, "RAY_TMPDIR": home}
        return run_together([(isolated([sys.executable, *arguments]), variables)], timeout)[0]


def run_driver(folder, *arguments, **variables):
    """Runs `driver.py`, and returns what it found."""
    assert_passed(run_privately(["-m", "tests.integrations.ray.driver", folder, *arguments], variables))
    return json.loads((folder / "outcomes.json").read_text())
