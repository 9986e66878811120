"""The chat model as a TPU would serve it, in bfloat16."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from systolic import _C
from systolic._offline import tracing
from tests.integrations.vllm.engines import complete, engine, tokens_of
from tests.integrations.vllm.models import CHAT_MODEL, logprobs
from tests.support import donors_in, needs_libtpu

TARGET, REQUESTS = "v6e-1", 8


@pytest.fixture(scope="module")
def llm():
    with engine(CHAT_MODEL, dtype="bfloat16", max_model_len=1024, max_num_batched_tokens=REQUESTS) as started:
        yield started


@pytest.fixture(scope="module")
def runner(llm):
    (found,) = llm.collective_rpc(lambda worker: worker.runner)
    return found


def decode_arguments(runner):
    return *map(torch.from_numpy, runner.step_inputs([], REQUESTS)), *runner.model.caches, *runner.model.weights


def test_the_decode_step_for_a_tpu_donates_the_caches_alone(runner):
    recorded = tracing.trace(runner.model.step, decode_arguments(runner), {}, TARGET).recorded
    donors = donors_in(recorded.stablehlo(_C.PRINT_FOR_TPU, TARGET))
    assert donors == [f"{len(runner.model.caches[0])}x16x3x64xbf16"] * 60


@needs_libtpu
def test_the_decode_step_compiles_for_a_tpu(runner):
    report = torch.tpu.offline.compile(runner.model.step, decode_arguments(runner), TARGET)
    assert report.fits
    assert report.output_bytes < runner.model.caches[0].nbytes


def test_bfloat16_chooses_tokens_that_are_nearly_the_best_in_float32(llm):
    prompt = AutoTokenizer.from_pretrained(CHAT_MODEL).encode("The three largest cities in the world are")
    (tokens,) = tokens_of(complete(llm, [prompt], 12))
    model = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    scores = logprobs(model, prompt + tokens[:-1])[-12:]
    # Logits of this size are multiples of 1/8 in bfloat16.
    assert (scores.amax(1) - scores[range(12), tokens]).max() <= 0.5
