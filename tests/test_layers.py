"""Each layer of src/ includes only itself and those below it, and only the shim sees PyTorch or Python."""

import re
import subprocess

import pytest

from systolic import _C
from tests import ROOT

SOURCE = ROOT / "src"
LOWEST_FIRST = ["base", "hlo", "view", "ops", "pjrt", "cache", "graph", "worker", "shim"]
HOST_LANGUAGE_HEADERS = {"ATen", "c10", "torch", "pybind11", "Python.h"}


def includes(layer):
    for path in sorted((SOURCE / layer).rglob("*")):
        if path.suffix in {".c", ".cpp", ".h"}:
            for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
                yield path.relative_to(ROOT), header


def test_every_folder_has_a_place_in_the_order():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == set(LOWEST_FIRST)


@pytest.mark.parametrize("layer", LOWEST_FIRST)
def test_includes_point_downward(layer):
    # A relative path would hide which layer it names.
    forbidden = {"..", *LOWEST_FIRST[LOWEST_FIRST.index(layer) + 1 :]}
    if layer != "shim":
        forbidden |= HOST_LANGUAGE_HEADERS
    assert [f"{path}: {header}" for path, header in includes(layer) if header.split("/")[0] in forbidden] == []


def test_the_module_exports_its_entry_point_alone():
    listed = subprocess.check_output(["nm", "--dynamic", "--defined-only", _C.__file__], text=True)
    assert [line.split()[-1] for line in listed.splitlines()] == ["PyInit__C"]
