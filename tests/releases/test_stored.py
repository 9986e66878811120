"""What an earlier release stored opens whole, and its cache directory is harmless."""

import itertools
import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch

from tests.support import run_python
from tests.test_export import IN_JAX

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(each.name for each in HERE.glob("[0-9]*")))
def release(request, tmp_path):
    """A copy, which a test may write to."""
    return shutil.copytree(HERE / request.param, tmp_path / request.param)


def resume(folder, **variables):
    """Returns how far the job's results are from those that the release went on to, and what it printed as errors."""
    code = (
        f"import os, runpy; os.chdir({str(folder)!r}); runpy.run_path({str(HERE / 'jobs.py')!r}, run_name='__main__')"
    )
    result = run_python(code, variables, args=[folder.name, "resume"])
    actual, expected = json.loads(result.stdout.splitlines()[-1]), json.loads((folder / "expected.json").read_text())
    assert len(actual) == len(expected) > 0
    return numpy.abs(numpy.subtract(actual, expected)).max(), result.stderr


@pytest.mark.parametrize("fuses", [0, 1], ids=["strict", "fuse"])
def test_a_checkpoint_resumes_to_the_same_losses(release, fuses):
    assert resume(release / "plain", TORCH_TPU_DEFER_AND_FUSE=fuses)[0] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("library", ["accelerate", "trainer"])
def test_a_librarys_checkpoint_does_so_by_its_random_state(release, library):
    assert resume(release / library)[0] < 1e-5
    for state in (release / library).rglob("rng_state_tpu_0.pth"):
        torch.save(torch.zeros(16, dtype=torch.uint8), state)
    assert resume(release / library)[0] > 1e-3


def test_an_exported_module_runs(release):
    folder = release / "exported"
    numpy.savez(folder / "inputs.npz", torch.linspace(-1, 1, 12).view(2, 6))
    run_python(IN_JAX, args=[folder])
    (actual,) = numpy.load(folder / "outputs.npz").values()
    numpy.testing.assert_allclose(actual, json.loads((folder / "expected.json").read_text()), atol=1e-6)


def test_a_cache_directory_is_harmless(release):
    folder, cache = release / "cached", release / "cached/cache"
    cache.chmod(0o700)
    variables = {"TORCH_TPU_CACHE_DIR": cache, "TORCH_TPU_TIER2_COMPILATION_CACHE": None}
    old = {each: each.read_bytes() for each in cache.glob("*.program")}
    distance, errors = resume(folder, **variables)
    assert old
    assert distance < 1e-5
    assert "cache" not in errors

    # At the worst, the old entries would have the names of new ones.
    new = set(cache.glob("*.program")) - set(old)
    assert new
    for entry, content in zip(sorted(new), itertools.cycle(old.values()), strict=False):
        entry.write_bytes(content)
    assert resume(folder, **variables)[0] < 1e-5

    run_python("from systolic import cli; exit(cli.main(['cache', 'clear']))", variables)
    assert not list(cache.glob("*.program"))
