"""`import torch` registers the device and does no more; a broken installation says so in one message."""

import pytest

from tests.support import run_python


def test_importing_only_registers():
    result = run_python(
        """
        import os, sys, torch

        assert torch.accelerator.current_accelerator() == torch.device("tpu")
        assert torch.accelerator.is_available() and torch.accelerator.device_count() == 1
        assert not {"torch._dynamo", "sympy", "jax", "libtpu"} & set(sys.modules)
        assert len(os.listdir("/proc/self/task")) == 1
        torch.manual_seed(0)
        assert not torch.tpu.is_initialized()
        assert "pjrt" not in open("/proc/self/maps").read()
        """,
        {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.stderr == ""


def test_cpu_programs_do_not_start_the_runtime():
    result = run_python(
        """
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        for (x,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(4, 4)), 2):
            model(x).sum().backward()
            optimizer.step()
        with torch.random.fork_rng():
            torch.testing.assert_close(torch.compile(torch.sin, backend="aot_eager")(x), x.sin())
        assert not torch.tpu.is_initialized()
        """
    )
    assert "Systolic" not in result.stderr


def test_a_fork_of_the_random_state_may_hold_the_first_use():
    run_python(
        """
        import torch

        with torch.random.fork_rng():
            within = torch.randn(4, device="tpu")
        with torch.random.fork_rng(enabled=False):
            assert torch.equal(within, torch.randn(4, device="tpu"))
        assert not torch.equal(within, torch.randn(4, device="tpu"))
        """
    )


def test_the_first_use_says_once_that_this_is_the_host():
    result = run_python("import torch; torch.ones(1, device='tpu').cpu(); torch.ones(2).tpu().cpu()")
    assert len(result.stderr.splitlines()) == 1
    assert "CPU" in result.stderr


def test_off_registers_nothing():
    code = "import torch; assert not hasattr(torch, 'tpu') and not torch.accelerator.is_available()"
    assert run_python(code, {"TORCH_TPU_PLATFORM": "off"}).stderr == ""


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("TPU_LIBRARY_PATH", "/no/such/plugin.so"),
        ("TPU_LIBRARY_PATH", __file__),
        ("TORCH_TPU_DEFER_AND_FUSE", "perhaps"),
        ("TORCH_TPU_MEMORY_LIMIT", "plenty"),
    ],
)
def test_a_bad_setting_is_named_at_the_first_use(variable, value):
    code = """
        import torch

        assert torch.ones(2).sum() == 2
        try:
            torch.ones(2, device="tpu")
        except (RuntimeError, ValueError) as error:
            print(error)
        """
    (message,) = run_python(code, {variable: value}).stdout.splitlines()
    assert variable in message
    assert value in message


@pytest.fixture
def other_shims(tmp_path):
    """A script's first line, after which the installation seems to be for two other versions of torch."""
    for version in ("1.8", "1.9"):
        (tmp_path / f"torch-{version}").mkdir()
    return f"import pathlib, systolic._shims; systolic._shims.NATIVE = pathlib.Path({str(tmp_path)!r})\n"


def test_an_unknown_torch_gives_one_message_and_still_works(other_shims):
    result = run_python(other_shims + "import torch; assert not hasattr(torch, 'tpu') and torch.ones(2).sum() == 2")
    assert result.stderr.count("built for torch 1.8, 1.9, but torch 2.") == 1
    assert "pip install 'torch==1.9.*'" in result.stderr


@pytest.mark.parametrize("command", ["doctor", "ops", "check none"])
def test_commands_give_that_message_once(command, other_shims):
    result = run_python(f"{other_shims}from systolic import cli; exit(cli.main({command.split()}))", check=False)
    assert result.returncode == 1
    assert (result.stdout + result.stderr).count("built for torch 1.8, 1.9") == 1
    assert "Traceback" not in result.stderr


def test_a_command_says_that_torch_is_missing():
    code = "import sys; sys.modules['torch'] = None; from systolic import cli; exit(cli.main(['ops']))"
    result = run_python(code, check=False)
    assert result.returncode == 1
    assert "torch is not installed" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("module", ["systolic.testing", "systolic.recording", "systolic.tpu"])
def test_a_module_of_ours_may_be_imported_before_torch(module):
    result = run_python(f"import {module}, torch; assert torch.ones(2, device='tpu').sum().item() == 2")
    assert "Warning" not in result.stderr


def test_exit_with_work_and_compiles_pending():
    code = "import torch; x = torch.ones(9, device='tpu'); kept = [x.sin(), x.cos().exp(), x.sum()]"
    run_python(code, {"TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled"})


def test_exit_while_another_thread_uses_the_device():
    run_python("""
        import threading, torch
        x, started = torch.ones(3, device="tpu", requires_grad=True), threading.Event()
        def work():
            while True:
                (x * x).sum().backward()
                x.grad.cpu()
                started.set()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
    """)


def test_the_ops_command_lists_derived_overloads():
    listing = run_python("from systolic import cli; cli.main(['ops', 'gelu*'])").stdout
    assert "gelu: default, out\n" in listing
    assert "gelu_: default\n" in listing
