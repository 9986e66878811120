"""vLLM's engine within this process, which starts in seconds."""

import contextlib
import os
from unittest import mock

from vllm import LLM, SamplingParams


@contextlib.contextmanager
def engine(model, **options):
    options = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32, **options}
    with mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        llm = LLM(str(model), skip_tokenizer_init=True, **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def complete(llm, prompts, count, options=None):
    """vLLM's RequestOutputs. `options` has a dict for each prompt, and without it they are greedy."""
    plain = {"temperature": 0, "ignore_eos": True, "max_tokens": count}
    params = [SamplingParams(**plain | each) for each in options or [{}] * len(prompts)]
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def tokens_of(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]
