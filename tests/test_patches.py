"""The table of patches: that it is complete, that its targets exist, and that each waits as long as it says."""

import importlib.util

import pytest

from systolic._patches import registry
from systolic._patches.table import PATCHES
from tests.support import run_python

INSTALLED = [patch for patch in PATCHES if importlib.util.find_spec(patch.module.partition(".")[0])]


@pytest.mark.parametrize("patch", INSTALLED, ids=lambda patch: patch.name)
def test_no_target_has_moved(patch):
    """The suites of other libraries run this too, each in the environment that has its library."""
    registry.check_targets(patch)
    assert not registry.outcome_of(patch).startswith("failed")


def test_each_function_that_we_replace_in_pytorch_is_a_target():
    run_python(
        """
        import importlib, inspect, pkgutil, sys, torch
        from systolic._patches import registry, table

        torch.compile(torch.sin)(torch.ones(2, device="tpu", requires_grad=True))
        ours = [patch for patch in table.PATCHES if patch.module.partition(".")[0] == "torch"]
        for patch in ours:
            importlib.import_module(patch.after or patch.module)
            registry.check_targets(patch)
        assert {registry.outcome_of(patch) for patch in ours} <= {"applied", "not needed"}
        targets = {id(pkgutil.resolve_name(target)) for patch in ours for target in patch.targets}

        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
        modules = [module for module in modules if inspect.ismodule(module) and "systolic" not in module.__name__]
        classes = [each for module in modules for each in vars(module).values() if type(each) is type]
        classes = [each for each in classes if "systolic" not in str(each.__module__)]
        found = {
            f"{owner.__name__}.{name}": value
            for owner in modules + classes
            for name, value in list(vars(owner).items())
            if type(value) is type(lambda: 0) and "/systolic/" in value.__code__.co_filename
        }
        assert len(found) > 10, found
        assert not (unlisted := [name for name, value in found.items() if id(value) not in targets]), unlisted
        """,
        {"TORCH_TPU_PLATFORM": None},
    )


def test_a_patch_waits_for_its_module_and_for_the_device():
    run_python(
        """
        import torch
        from systolic._patches import registry, table

        def applied():
            return {patch.name for patch in table.PATCHES if registry.outcome_of(patch) == "applied"}

        import torch._dynamo
        assert applied() <= {patch.name for patch in table.PATCHES if patch.when is table.When.IMPORTED}
        torch.ones(1, device="tpu")
        assert not torch._dynamo.config.allow_rnn
        assert {"dynamo:register_interface", "printing:release_frames"} <= applied()
        assert ("dynamo:allow_rnns" in applied()) == (torch.__version__ >= "2.13")
        assert "tensor_files:adapt_safetensors" not in applied()
        import safetensors
        assert "tensor_files:adapt_safetensors" in applied()
        """,
        {"TORCH_TPU_PLATFORM": None},
    )


def test_a_module_that_is_the_first_to_import_torch_is_patched(tmp_path):
    (tmp_path / "safetensors.py").write_text("import torch\ndef safe_open(): ...")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import safetensors; print(type(safetensors.safe_open))"
    assert "tensor_files" in run_python(code).stdout


def test_a_target_that_has_moved_is_reported_only_to_a_program_that_uses_the_device(tmp_path):
    (tmp_path / "safetensors.py").write_text("")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import torch, safetensors"
    assert "Systolic" not in run_python(code, {"TORCH_TPU_PLATFORM": None}).stderr
    doctor = run_python(f"{code}; from systolic import cli; sys.exit(cli.main(['doctor']))", check=False)
    assert doctor.returncode == 1
    assert "safetensors.safe_open  [failed: " in doctor.stdout
    assert "It was written for safetensors 0.8" in doctor.stderr
    assert all(patch.reason in doctor.stdout for patch in PATCHES)


def test_a_write_through_unfold_is_traced_rightly_before_the_devices_first_use():
    run_python(
        """
        import torch

        class Windows(torch.nn.Module):
            def forward(self, x):
                x = x.to("tpu") + 0
                x.unfold(0, 2, 3).mul_(10)
                return x

        program = torch.export.export(Windows(), (torch.arange(8.0),)).run_decompositions()
        assert not torch.tpu.is_initialized()
        assert program.module()(torch.arange(8.0)).tolist() == [0, 10, 2, 30, 40, 5, 60, 70]
        """
    )
