"""The chat model's decode step as a TPU would get it, in bfloat16. SGLang's scheduler is built in this process."""

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import PortArgs, ServerArgs

from systolic import _C
from systolic._offline import tracing
from systolic.integrations._steps import padding
from tests.integrations.vllm.models import CHAT_MODEL
from tests.support import donors_in, needs_libtpu

TARGET, REQUESTS, CONTEXT, CACHED_TOKENS, PAGE = "v6e-1", 8, 1024, 4096, 16


@pytest.fixture(scope="module")
def model():
    load_plugins()
    from sglang.srt.managers.scheduler import Scheduler

    arguments = ServerArgs(
        model_path=CHAT_MODEL,
        dtype="bfloat16",
        context_length=CONTEXT,
        max_running_requests=REQUESTS,
        max_total_tokens=CACHED_TOKENS,
        chunked_prefill_size=PAGE,
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    threads = torch.get_num_threads()
    yield Scheduler(arguments, PortArgs.init_new(arguments)).tp_worker.model_runner.paged_model
    torch.set_num_threads(threads)
    torch.compiler.set_stance("default")
    torch.distributed.destroy_process_group()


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
