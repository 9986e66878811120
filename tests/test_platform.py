"""Choosing a runtime, finding its plugin and reading variables, against a fake sysfs."""

import importlib.util
import os
import re
import sys
import typing
from pathlib import Path
from types import SimpleNamespace

import pytest

import systolic
from systolic import _C
from systolic._base import env
from systolic._runtime import hardware, plugins, selection
from tests import ROOT
from tests.fake_machine import FakeMachine
from tests.support import run_python


def find(name, *, is_runtime=True):
    return plugins.find(_C.PLATFORMS[name], "A test asked", is_runtime=is_runtime)


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in ("TORCH_TPU_PLATFORM", "TPU_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=None))


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    return FakeMachine(tmp_path)


def test_only_tpus_count_among_pci_devices(machine):
    assert selection.choose() == ("host", "no TPU was found")
    machine.add_pci_device("0x0042")  # Google's network card
    machine.add_pci_device("0x0063", vendor="0x8086")
    (machine.root / "sys/bus/pci/devices/unreadable").mkdir()
    assert selection.choose().kind == "host"
    machine.add_pci_device("0x006f")
    assert selection.choose() == ("tpu", "this machine has a TPU v6e")


@pytest.mark.parametrize(
    ("device", "name"),
    [("0x0063", "v5e"), ("0x0062", "v5p"), ("0x006f", "v6e"), ("0x0076", "v7"), ("0x007c", "v8t"), ("0x0083", "v8i")],
)
def test_each_generation_is_found(machine, device, name):
    nodes = [machine.add_pci_device(device) for _ in range(2)]
    machine.add_pci_device(device, has_node=False)
    assert [(tpu.name, tpu.node) for tpu in hardware.usable_tpus()] == [(f"TPU {name}", node) for node in nodes]


@pytest.mark.parametrize("device", ["0x0027", "0x005e"])
def test_an_old_chip_is_an_error_and_not_a_move_to_the_host(machine, device):
    machine.add_pci_device(device)
    assert selection.choose().kind == "tpu"
    with pytest.raises(RuntimeError, match=r"TPU v[24].*does not support. Use one of v5e.*PLATFORM=host"):
        hardware.usable_tpus()


def test_a_device_out_of_reach_names_the_fix(machine, monkeypatch):
    node = machine.add_pci_device(has_node=False)
    with pytest.raises(RuntimeError, match=r"no file for it\. Start a container with --privileged"):
        hardware.usable_tpus()
    node.symlink_to("/dev/null")
    # File modes would not stop a test that runs as root.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(RuntimeError, match=f"no permission to read and write {node}.*chmod"):
        hardware.usable_tpus()


def test_devices_that_are_all_held_name_their_holders(machine):
    first, second = machine.add_pci_device(), machine.add_pci_device()
    machine.add_process(1, "init", "/dev/null")
    machine.add_process(4242, "jupyter", first)
    assert len(hardware.usable_tpus()) == 2
    machine.add_process(4343, "python3", second)
    with pytest.raises(RuntimeError, match=rf"in use by another process.*process 4242 \(jupyter\) holds {first}"):
        hardware.usable_tpus()


def test_the_variable_overrides_the_hardware(machine, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "TPU")
    assert selection.choose().kind == "tpu"
    machine.add_pci_device()
    monkeypatch.setenv("TORCH_TPU_PLATFORM", " host ")
    assert selection.choose().kind == "host"
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "cuda")
    assert selection.choose() == ("cuda", "TORCH_TPU_PLATFORM is cuda")
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "off")
    assert selection.choose() is None
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "gpu")
    with pytest.raises(ValueError, match="TORCH_TPU_PLATFORM must be one of auto, tpu, host, cuda, off, but got 'gpu'"):
        selection.choose()


def test_a_usable_gpu_stays_the_accelerator(machine, monkeypatch):
    sys.modules["torch.version"].cuda = "13.0"
    assert selection.choose().kind == "host"
    (machine.root / "dev").mkdir()
    (machine.root / "dev/nvidia0").touch()
    sys.modules["torch.version"].cuda = None
    assert selection.choose().kind == "host"
    sys.modules["torch.version"].cuda = "13.0"
    assert selection.choose() is None
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert selection.choose().kind == "host"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert selection.choose() is None
    machine.add_pci_device()
    assert selection.choose().kind == "tpu"


def test_each_row_of_the_table_can_be_chosen():
    assert set(typing.get_args(selection.Name)) == set(_C.PLATFORMS)


def test_code_asks_for_capabilities_and_not_names():
    names = "|".join(_C.PLATFORMS)
    comparison = re.compile(rf'(kind|runtime\(\)|platform(\(\))?\.name) [!=]= "({names})"|strcmp\(.*"({names}|cpu)"')
    sources = [*(ROOT / "src").rglob("*.c*"), *Path(systolic.__file__).parent.rglob("*.py")]
    # TorchTPU is looked for before the table can be loaded.
    assert [path.name for path in sources if comparison.search(path.read_text())] == ["_autoload.py"]


def test_plugins_are_found_without_importing_their_packages():
    script = """
        import sys, torch
        from systolic import _C
        from systolic._runtime import plugins
        print(*(plugins.find(_C.PLATFORMS[name], "", is_runtime=True) for name in ("host", "cuda")))
        assert not {"jax", "jax_plugins", "libtpu", "xla_plugins"} & set(sys.modules)
    """
    paths = run_python(script, {"TORCH_TPU_PLATFORM": "host"}).stdout.split()
    assert [Path(path).name for path in paths] == ["xla_cpu_pjrt.so", "xla_cuda_plugin.so"]


def test_a_named_plugin_serves_the_runtime_but_no_other_compiler(tmp_path, monkeypatch):
    plugin = tmp_path / "own.so"
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(plugin))
    with pytest.raises(RuntimeError, match=r"TPU_LIBRARY_PATH is .*, which is not a file"):
        find("host")
    plugin.touch()
    assert find("host") == find("tpu") == find("cuda") == str(plugin)
    assert Path(find("cuda", is_runtime=False)).name == "xla_cuda_plugin.so"


def test_only_a_tpu_heeds_the_variable_that_jax_sets(tmp_path, monkeypatch):
    libtpu = tmp_path / "libtpu.so"
    libtpu.touch()
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(libtpu))
    assert [Path(find(name)).name for name in ("host", "cuda")] == ["xla_cpu_pjrt.so", "xla_cuda_plugin.so"]
    assert find("tpu") == find("tpu", is_runtime=False) == str(libtpu)


@pytest.mark.parametrize(
    ("name", "fix"), [("host", "xla-cpu-pjrt"), ("tpu", "systolic[tpu]"), ("cuda", "systolic[cuda]")]
)
def test_a_missing_package_names_the_fix(monkeypatch, name, fix):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match=f"A test asked, but .* is not installed.*pip install '{re.escape(fix)}'"):
        find(name)


@pytest.mark.parametrize(
    ("value", "expected"), [("1", True), (" True ", True), ("ON", True), ("no", False), ("", None)]
)
def test_flags(monkeypatch, value, expected):
    monkeypatch.setenv("SETTING", value)
    for default in (False, True):
        assert env.flag("SETTING", default) is (default if expected is None else expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", 7), ("0", 0), ("1_000", 1000), ("1e9", 10**9), ("12b", 12), ("500M", 500 << 20), ("1.5 GiB", 3 << 29)],
)
def test_byte_counts(monkeypatch, value, expected):
    monkeypatch.setenv("SETTING", value)
    assert env.byte_count("SETTING", 7) == expected


@pytest.mark.parametrize("value", ["maybe", "-1", "2 pages", "1e99", "nan"])
def test_a_bad_value_names_its_variable(monkeypatch, value):
    monkeypatch.setenv("SETTING", value)
    for read in (env.flag, env.byte_count):
        with pytest.raises(ValueError, match=f"SETTING must be .* but got '{value}'"):
            read("SETTING", False)
