"""Each folder of C or Python uses only itself and the folders before it in these lists, so no two are on a cycle."""

import ast
import graphlib
import re
import subprocess
from pathlib import Path

import pytest

from systolic import _C, _shims
from tests import ROOT

SOURCE, PACKAGE = ROOT / "src", Path(_shims.__file__).parent


def within(folder, names):
    return [f"{folder}/{name}" for name in names.split()]


C_LAYERS = [
    *("base", "hlo", "view", "lowering"),
    *within("ops", "pointwise special shape indexing reduction linalg random nn attention custom sparse_core"),
    *("ops/collective", "ops", "pjrt", "cache"),
    *within("graph", "shapes core distributed compile exec eager capture api"),
    *("worker", "shim"),
]
# The modules at the top of the package each have a place of their own.
PYTHON_LAYERS = [
    *("__init__", "_shims", "_C", "_base", "_diagnostics", "_runtime", "_distributed", "recording", "_compile"),
    *(
        "_offline",
        "tpu/distributed",
        "tpu",
        "tpu/pallas",
        "tpu/pallas/verifier",
        "tpu/ops",
        "_compositions",
        "_patches/torchrec",
        "_patches",
    ),
    *(
        "integrations",
        "integrations/vllm/kv_transfer",
        "integrations/vllm",
        "integrations/verl",
        "integrations/sglang",
        "testing",
        "_torch_tpu",
        "_registration",
        "_autoload",
    ),
    *("cli/acceptance", "cli", "__main__"),
]
HOST_LANGUAGE_HEADERS = {"ATen", "c10", "torch", "pybind11", "Python.h"}


def c_files():
    return sorted(path.relative_to(SOURCE) for path in SOURCE.rglob("*") if path.suffix in {".c", ".cpp", ".h"})


def includes(path, opening):
    return re.findall(rf'^\s*#\s*include\s*{opening}(.+?)[">]', (SOURCE / path).read_text(), re.MULTILINE)


def python_files():
    return sorted(path.relative_to(PACKAGE) for pattern in ("*.py", "*.pyi") for path in PACKAGE.rglob(pattern))


def python_layer(path):
    return path.stem if len(path.parts) == 1 else path.parent.as_posix()


def imported_files(path):
    """Those that are imported within functions count too."""
    by_name = {
        ".".join(("systolic", *each.with_suffix("").parts)).removesuffix(".__init__"): each for each in python_files()
    }
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (by_name[alias.name] for alias in node.names if alias.name in by_name)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path}: a relative import would hide which layer it names"
            if node.module in by_name:
                yield from (by_name.get(f"{node.module}.{alias.name}", by_name[node.module]) for alias in node.names)


def test_every_folder_has_a_place_in_the_order():
    assert {path.parent.as_posix() for path in c_files()} == set(C_LAYERS)
    assert set(map(python_layer, python_files())) == set(PYTHON_LAYERS)


@pytest.mark.parametrize("layer", C_LAYERS)
def test_includes_point_downward(layer):
    allowed = C_LAYERS[: C_LAYERS.index(layer) + 1]
    own = [path for path in c_files() if path.parent.as_posix() == layer]
    quoted = [(str(path), header) for path in own for header in includes(path, '"')]
    assert [each for each in quoted if each[1].rpartition("/")[0] not in allowed] == []
    if layer != "shim":
        assert not {header.split("/")[0] for path in own for header in includes(path, "<")} & HOST_LANGUAGE_HEADERS


@pytest.mark.parametrize("layer", PYTHON_LAYERS)
def test_imports_point_downward(layer):
    allowed = PYTHON_LAYERS[: PYTHON_LAYERS.index(layer) + 1]
    own = [path for path in python_files() if python_layer(path) == layer]
    pairs = [(path, imported) for path in own for imported in imported_files(path)]
    assert [f"{path}: {imported}" for path, imported in pairs if python_layer(imported) not in allowed] == []


def test_no_two_modules_of_the_graph_need_each_other():
    needs = {}
    for path in c_files():
        if path.parts[0] == "graph":
            module = path.with_suffix("").as_posix()
            needs.setdefault(module, set()).update({each.removesuffix(".h") for each in includes(path, '"')} - {module})
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= set(needs)


def test_no_layer_calls_upward_without_an_include():
    """A header could declare what a higher folder defines. The objects' symbols show what is really called."""
    objects = ROOT / "build/extension/CMakeFiles/core.dir/src"
    built = [path for path in c_files() if path.suffix == ".c" and path.parts[0] != "worker"]
    if not objects.is_dir():
        pytest.skip("the extension was built elsewhere")
    listed = subprocess.check_output(["nm", "-gPA", *(f"{path}.o" for path in built)], cwd=objects, text=True)
    symbols = [(file.rpartition("/")[0], name, kind) for file, name, kind, *_ in map(str.split, listed.splitlines())]
    defined = {name: C_LAYERS.index(layer) for layer, name, kind in symbols if kind != "U"}
    assert [(layer, name) for layer, name, _ in symbols if defined.get(name, 0) > C_LAYERS.index(layer)] == []


def test_the_module_exports_its_entry_point_alone():
    listed = subprocess.check_output(["nm", "--dynamic", "--defined-only", _C.__file__], text=True)
    assert [line.split()[-1] for line in listed.splitlines()] == ["PyInit__C"]


def test_no_other_library_can_take_the_calls_to_the_core():
    offered = subprocess.check_output(["nm", "--dynamic", "--defined-only", _shims.CORE], text=True)
    assert {line.split()[-1][:7] for line in offered.splitlines()} == {"__wrap_"}
