"""What is refused before a server starts."""

import pytest
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from systolic.integrations.sglang import limits
from tests.integrations.vllm.models import save_mixture, save_tiny
from tests.support import run_python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    load_plugins()
    path = tmp_path_factory.mktemp("llama")
    save_tiny(path)
    return str(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pp_size", 2),
        ("dp_size", 2),
        ("enable_lora", True),
        ("speculative_algorithm", "NGRAM"),
        ("kv_cache_dtype", "bf16"),
        ("enable_eplb", True),
        ("moe_a2a_backend", "deepep"),
        ("moe_runner_backend", "deep_gemm"),
        ("enable_hierarchical_cache", True),
        ("enable_deterministic_inference", True),
        ("attention_backend", "triton"),
        ("sampling_backend", "flashinfer"),
        ("device", "cuda"),
    ],
)
def test_an_argument_is_refused_by_name(folder, name, value):
    with pytest.raises(ValueError, match=f"Systolic.*--{name.replace('_', '-')}"):
        ServerArgs(model_path=folder, **{name: value}).resolve_once()


def test_sparse_attention_is_refused(tmp_path):
    save_mixture(tmp_path, "deepseek_v3", index_topk=16, index_head_dim=16, index_n_heads=2)
    with pytest.raises(ValueError, match="sparse attention"):
        limits.check_model(ModelConfig(str(tmp_path)))


def test_the_http_server_leaves_the_device_to_the_scheduler(folder):
    code = """
        import sys, torch
        from sglang.srt.arg_groups.model_override_base import resolving_view
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs
        load_plugins()
        import sglang.srt.entrypoints.http_server
        arguments = ServerArgs(model_path=sys.argv[1])
        arguments.resolve_once()
        print(resolving_view(arguments).device, torch.tpu.is_initialized())
    """
    assert run_python(code, args=[folder]).stdout.split()[-2:] == ["tpu", "False"]


def test_without_the_device_sglang_is_left_alone():
    code = """
        import sys
        from sglang.srt.platforms import current_platform
        from sglang.srt.plugins import load_plugins
        load_plugins()
        print(current_platform.is_out_of_tree(), "systolic.integrations.sglang.hooks" in sys.modules)
    """
    assert run_python(code, {"TORCH_TPU_PLATFORM": "off"}).stdout.split()[-2:] == ["False", "False"]
