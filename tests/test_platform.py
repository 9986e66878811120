"""Choosing a runtime, finding its plugin and reading variables, against a fake sysfs."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from systolic import _env, _platform

TPU = _platform.Choice("tpu", "a test asked")
HOST = _platform.Choice("host", "a test asked")


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    for name in ("TORCH_TPU_PLATFORM", "TPU_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "torch.version", SimpleNamespace(cuda=None))


def add_pci_device(root, address, vendor, device):
    directory = root / "sys/bus/pci/devices" / address
    directory.mkdir(parents=True)
    (directory / "vendor").write_text(f"{vendor}\n")
    (directory / "device").write_text(f"{device}\n")


def add_gpu(root):
    (root / "dev").mkdir()
    (root / "dev/nvidia0").touch()


def test_only_tpus_count_among_pci_devices(tmp_path):
    assert _platform.choose(tmp_path) == ("host", "no TPU was found")
    add_pci_device(tmp_path, "0000:00:04.0", "0x1ae0", "0x0042")  # Google's network card
    add_pci_device(tmp_path, "0000:00:05.0", "0x8086", "0x0063")
    (tmp_path / "sys/bus/pci/devices/unreadable").mkdir()
    assert _platform.choose(tmp_path).kind == "host"
    add_pci_device(tmp_path, "0000:00:06.0", "0x1ae0", "0x006f")
    assert _platform.choose(tmp_path) == ("tpu", "found a TPU v6e")


def test_the_variable_overrides_the_hardware(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "TPU")
    assert _platform.choose(tmp_path).kind == "tpu"
    add_pci_device(tmp_path, "0000:00:06.0", "0x1ae0", "0x0063")
    monkeypatch.setenv("TORCH_TPU_PLATFORM", " host ")
    assert _platform.choose(tmp_path).kind == "host"
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "off")
    assert _platform.choose(tmp_path) is None
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "gpu")
    with pytest.raises(ValueError, match="TORCH_TPU_PLATFORM must be one of auto, tpu, host, off, but got 'gpu'"):
        _platform.choose(tmp_path)


def test_a_usable_gpu_stays_the_accelerator(tmp_path, monkeypatch):
    add_gpu(tmp_path)
    assert _platform.choose(tmp_path).kind == "host"
    sys.modules["torch.version"].cuda = "13.0"
    assert _platform.choose(tmp_path) is None
    assert _platform.choose(tmp_path / "no-gpu").kind == "host"
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert _platform.choose(tmp_path).kind == "host"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert _platform.choose(tmp_path) is None
    add_pci_device(tmp_path, "0000:00:06.0", "0x1ae0", "0x0063")
    assert _platform.choose(tmp_path).kind == "tpu"


def test_plugins_are_found_without_importing_anything_heavy():
    script = f"""
import sys, types
package = sys.modules["systolic"] = types.ModuleType("systolic")
package.__path__ = [{str(Path(_platform.__file__).parent)!r}]
from systolic import _platform
_platform.choose()
print(_platform.plugin_path(_platform.Choice("host", "")), _platform.libtpu_path())
assert not {{"torch", "libtpu", "xla_plugins"}} & set(sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    assert [Path(path).name for path in output.split()] == ["xla_cpu_pjrt.so", "libtpu.so"]


def test_a_named_plugin_serves_either_runtime_but_not_checks(tmp_path, monkeypatch):
    plugin = tmp_path / "xla_cuda_plugin.so"
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(plugin))
    with pytest.raises(RuntimeError, match=r"TPU_LIBRARY_PATH is .*, which is not a file"):
        _platform.plugin_path(HOST)
    plugin.touch()
    assert _platform.plugin_path(HOST) == _platform.plugin_path(TPU) == str(plugin)
    assert Path(_platform.libtpu_path()).name == "libtpu.so"


def test_the_host_ignores_the_variable_that_jax_sets(tmp_path, monkeypatch):
    libtpu = tmp_path / "libtpu.so"
    libtpu.touch()
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(libtpu))
    assert Path(_platform.plugin_path(HOST)).name == "xla_cpu_pjrt.so"
    assert _platform.plugin_path(TPU) == _platform.libtpu_path() == str(libtpu)


def test_a_missing_package_names_the_fix(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="pip install xla-cpu-pjrt"):
        _platform.plugin_path(HOST)
    with pytest.raises(RuntimeError, match=r"because a test asked, but libtpu is not installed.*systolic\[tpu\]"):
        _platform.plugin_path(TPU)
    with pytest.raises(RuntimeError, match=r"systolic\[tpu\]"):
        _platform.libtpu_path()


@pytest.mark.parametrize(
    ("value", "expected"), [("1", True), (" True ", True), ("ON", True), ("no", False), ("", None)]
)
def test_flags(monkeypatch, value, expected):
    monkeypatch.setenv("SETTING", value)
    for default in (False, True):
        assert _env.flag("SETTING", default) is (default if expected is None else expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [("", 7), ("0", 0), ("1_000", 1000), ("1e9", 10**9), ("12b", 12), ("500M", 500 << 20), ("1.5 GiB", 3 << 29)],
)
def test_byte_counts(monkeypatch, value, expected):
    monkeypatch.setenv("SETTING", value)
    assert _env.byte_count("SETTING", 7) == expected


@pytest.mark.parametrize("value", ["maybe", "-1", "2 pages", "1e99", "nan"])
def test_a_bad_value_names_its_variable(monkeypatch, value):
    monkeypatch.setenv("SETTING", value)
    for read in (_env.flag, _env.byte_count):
        with pytest.raises(ValueError, match=f"SETTING must be .* but got '{value}'"):
            read("SETTING", False)
