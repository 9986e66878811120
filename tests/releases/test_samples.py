"""The samples in the docs of earlier releases run as they were printed."""

import re
from pathlib import Path

import pytest

from tests.ranks import LOOPBACK_ONLY, free_port
from tests.support import needs_libtpu, run_python

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
PAGES = sorted(str(each.relative_to(HERE)) for each in HERE.glob("*/samples/*.md"))
OFFLINE = "0.1.0/samples/offline.md"
# The steps that CHANGELOG.md asks of a program.
UPGRADES = {"0.1.0/samples/migrating.md": {"TORCH_TPU_PLATFORM": "host"}}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (HERE / page).read_text(), re.MULTILINE | re.DOTALL))


def run(code, folder, variables):
    script = folder / "samples.py"
    script.write_text(f"import os; os.chdir({str(folder)!r})\n{code}")
    job = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free_port(), **LOOPBACK_ONLY}
    return run_python(
        script, {"TORCH_TPU_PLATFORM": None, **(job if "init_process_group" in code else {}), **variables}
    )


@pytest.mark.parametrize("page", [pytest.param(each, marks=[needs_libtpu] * (each == OFFLINE)) for each in PAGES])
def test_samples_run_in_order(page, tmp_path):
    run(code_of(page), tmp_path, UPGRADES.get(page, {}))


def test_the_offline_samples_run_for_another_target(tmp_path):
    """It needs no libtpu."""
    code = code_of(OFFLINE).replace('"v5e-1"', '"h100"').replace('"v5e-16"', '"h100-16"')
    assert "h100-16" in run(code, tmp_path, {}).stdout
