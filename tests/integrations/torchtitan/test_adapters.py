"""What Systolic changes in TorchTitan 0.3 as that is imported. No trainer is started."""

import datetime
import types

import pytest
import torch.distributed as dist
from torchtitan.config import ConfigManager
from torchtitan.distributed.utils import set_pg_timeouts

from systolic._distributed.backend import backend_of
from systolic._patches.torchtitan import adapt_configs


@pytest.mark.parametrize(
    ("option", "fix"),
    [
        ("--parallelism.spmd_backend=spmd_types", "spmd_backend=partial_dtensor"),
        ("--compile.enable_async_tensor_parallel", "Leave out"),
    ],
)
def test_what_cannot_work_is_refused(option, fix, capsys):
    # The parser turns a ValueError into a message.
    with pytest.raises(SystemExit):
        ConfigManager().parse_args(["--module=llama3", "--config=llama3_debugmodel", "--compile.enable", option])
    assert fix in " ".join(capsys.readouterr().err.replace("│", " ").split())


def test_another_release_gets_a_warning():
    with pytest.warns(UserWarning, match="supports TorchTitan 0.3 with torch 2.13, and 0.4 with"):
        adapt_configs(types.ModuleType("torchtitan.config.configs"))


def test_the_shorter_timeout_reaches_the_backend(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    timeout = datetime.timedelta(seconds=7)
    dist.init_process_group("tpu_dist", store=dist.HashStore(), rank=0, world_size=1)
    try:
        set_pg_timeouts(timeout, types.SimpleNamespace(get_all_one_dimensional_meshes=dict))
        assert backend_of(dist.group.WORLD).timeout == timeout
    finally:
        dist.destroy_process_group()
