"""vLLM's engine within this process, which starts in seconds."""

import contextlib
import os
from unittest import mock

from vllm import LLM, SamplingParams

from systolic import _C
from systolic._runtime import targets
from systolic.integrations import _programs
from tests.support import counted, donors_in


@contextlib.contextmanager
def engine(model, **options):
    options = {
        "dtype": "float32",
        # vLLM's default, which is 64 in 0.36, would leave most of these prompts within one page.
        "block_size": 16,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 32,
        "skip_tokenizer_init": True,
        **options,
    }
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        llm = LLM(str(model), **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@contextlib.contextmanager
def warm_engine(model, sizes=(16,), **options):
    """Fails at the end if anything has needed a program that the warm-up did not compile."""
    with engine(model, compilation_config={"compile_sizes": list(sizes)}, **options) as llm, counted() as growth:
        yield llm
    assert (growth["programs"], growth["fallbacks"]) == (0, 0)


@contextlib.contextmanager
def checked_for_h100():
    """Afterwards, XLA's CUDA compiler must accept every program, and each step must donate its model's caches."""
    made, record = [], _programs.Recording

    def keep(function, *examples):
        made.append((function.__self__._function, record(function, *examples)))
        return made[-1][1]

    with mock.patch.object(_programs, "Recording", keep):
        yield
    steps = 0
    for function, recording in made:
        text = recording._native.stablehlo(_C.PRINT_FOR_TPU, "h100")
        assert _C.OfflineJob(text, targets.prepare("h100").name).analyze()["optimized"]
        if getattr(function, "__name__", None) == "step":
            caches, steps = function.__self__.caches, steps + 1
            shapes = [[int(size) for size in each.split("x")[:-1]] for each in donors_in(text)]
            assert [shape for shape in shapes if len(shape) > 1] == [list(cache.shape) for cache in caches]
    assert steps


def metric(llm, name):
    """The engine needs disable_log_stats=False."""
    return next(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")


def complete(llm, prompts, count, options=None, adapters=None):
    """vLLM's RequestOutputs. `options` has a dict for each prompt, and without it they are greedy."""
    plain = {"temperature": 0, "ignore_eos": True, "max_tokens": count}
    params = [SamplingParams(**plain | each) for each in options or [{}] * len(prompts)]
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, params, lora_request=adapters, use_tqdm=False)


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]
