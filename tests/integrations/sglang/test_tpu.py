"""Decode steps as an accelerator would get them, in bfloat16. SGLang's scheduler is built without a server."""

import contextlib

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs

from systolic import _C
from systolic._offline import tracing
from systolic.integrations._steps import padding
from tests.integrations.steps import MANY_EXPERTS
from tests.integrations.vllm.models import CHAT_MODEL, save_mixture
from tests.support import donors_in, needs_libtpu, run_python

TARGET, REQUESTS, CONTEXT, CACHED_TOKENS, PAGE = "v6e-1", 8, 1024, 4096, 16


@contextlib.contextmanager
def paged_model(path, **options):
    """A process can do this only once."""
    load_plugins()
    from sglang.srt.managers.scheduler import Scheduler

    arguments = ServerArgs(
        model_path=path, dtype="bfloat16", max_running_requests=REQUESTS, chunked_prefill_size=PAGE, **options
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    threads = torch.get_num_threads()
    yield Scheduler(arguments, PortArgs.init_new(arguments)).tp_worker.model_runner.paged_model
    torch.set_num_threads(threads)
    torch.compiler.set_stance("default")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def model():
    with paged_model(CHAT_MODEL, context_length=CONTEXT, max_total_tokens=CACHED_TOKENS) as started:
        yield started


def decode_arguments(model):
    return *map(torch.from_numpy, padding(REQUESTS, (REQUESTS, CONTEXT // PAGE))), *model.caches, *model.weights


def test_the_decode_step_for_a_tpu_donates_the_caches_alone(model):
    recorded = tracing.trace(model.step, decode_arguments(model), {}, TARGET).recorded
    assert (
        donors_in(recorded.stablehlo(_C.PRINT_FOR_TPU, TARGET))
        == [f"{CACHED_TOKENS // PAGE + 1}x{PAGE}x3x64xbf16"] * 60
    )


@needs_libtpu
def test_the_decode_step_compiles_for_a_tpu(model):
    report = torch.tpu.offline.compile(model.step, decode_arguments(model), TARGET)
    assert report.fits
    assert report.output_bytes < model.caches[0].nbytes


@pytest.mark.parametrize(("kind", "cache"), [("deepseek_v3", "fp8_e4m3"), ("gpt_oss", "auto")])
def test_the_step_of_a_mixture_for_an_h100(tmp_path, kind, cache):
    # SGLang's gpt-oss takes the file's dtype for some of its weights, whatever --dtype says.
    save_mixture(tmp_path, kind, **MANY_EXPERTS[kind]).bfloat16().save_pretrained(tmp_path)
    code = """
        import sys
        from tests.integrations.sglang.test_tpu import paged_model
        from tests.integrations.steps import CACHED_TOKENS, assert_lean_for_an_h100
        options = {"kv_cache_dtype": sys.argv[2], "max_total_tokens": CACHED_TOKENS, "skip_tokenizer_init": True}
        with paged_model(sys.argv[1], **options) as model:
            assert_lean_for_an_h100(model)
    """
    run_python(code, args=[tmp_path, cache])
