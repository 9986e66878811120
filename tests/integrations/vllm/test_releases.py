"""What only one of vLLM's releases has, and a release that is not served."""

import pytest
import torch
from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError

from systolic.integrations.vllm import versions
from tests.integrations.vllm.engines import complete, tokens_of, warm_engine
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny
from tests.support import counted, run_python

needs_newer = pytest.mark.skipif(versions.IS_OLDER, reason="vLLM 0.32 lacks this option")


def test_another_release_is_refused():
    run_python(
        """
        import pytest, vllm.version
        vllm.version.__version__ = "0.34.1"
        with pytest.raises(RuntimeError, match="serves vLLM 0.32 and 0.36, but this is 0.34.1; install"):
            from vllm import LLM
        """
    )


def test_scores_of_listed_tokens_in_a_prompt_are_refused(tmp_path):
    save_tiny(tmp_path)
    with warm_engine(tmp_path) as llm, pytest.raises(VLLMValidationError, match="prompt_logprob_token_ids"):
        complete(llm, [[5, 6, 7]], 1, [{"prompt_logprob_token_ids": [[1], [2]]}])


@needs_newer
def test_masked_tokens_are_scored_in_a_prompt_and_never_chosen(tmp_path):
    model, (prompt,) = save_tiny(tmp_path), random_prompts(20)
    masked = [prompt[3], *greedy(model, prompt, 3)]
    with warm_engine(tmp_path, masked_token_ids=masked) as llm:
        (output,) = complete(llm, [prompt], 8, [{"logprobs": 0, "prompt_logprobs": 0}])
    (tokens,) = tokens_of([output])
    assert tokens == greedy(model, prompt, 8, suppress_tokens=masked)
    expected = logprobs(model, prompt)
    assert output.prompt_logprobs[3][prompt[3]].logprob == pytest.approx(float(expected[2, prompt[3]]), abs=1e-3)
    remaining = expected[-1].index_fill(0, torch.tensor(masked), -torch.inf).log_softmax(0)
    assert output.outputs[0].logprobs[0][tokens[0]].logprob == pytest.approx(float(remaining.max()), abs=1e-3)


@needs_newer
def test_a_prompt_is_scored_from_a_later_position(tmp_path):
    model, (prompt,) = save_tiny(tmp_path), random_prompts(90)
    options = {"prompt_logprobs": 0, "prompt_logprob_start": 40, "skip_reading_prefix_cache": False}
    with warm_engine(tmp_path) as llm:
        outputs = [complete(llm, [prompt], 1, [options])[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    expected = logprobs(model, prompt)[range(40, 89), prompt[41:]].tolist()
    for output in outputs:
        assert output.prompt_logprobs[:41] == [None] * 41
        scores = [row[token].logprob for row, token in zip(output.prompt_logprobs[41:], prompt[41:], strict=True)]
        assert scores == pytest.approx(expected, abs=1e-3)


@needs_newer
def test_three_steps_in_flight_with_preemption_and_a_probe_of_health(tmp_path):
    model, prompts = save_tiny(tmp_path), random_prompts(30, 3, 45, 17)
    with warm_engine(tmp_path, async_scheduling_depth=3, max_model_len=80, num_gpu_blocks_override=8) as llm:
        outputs = complete(llm, prompts, 24, [{"repetition_penalty": 1.5}] * 4)
        with counted() as growth:
            assert llm.collective_rpc("probe_forward") == [None]
    assert growth["launches"] == 1
    assert tokens_of(outputs) == [greedy(model, prompt, 24, repetition_penalty=1.5) for prompt in prompts]


@needs_newer
@pytest.mark.parametrize(
    "options", [{"monokernel": True}, {"release_weight_page_cache": True}, {"model_share_config": {}}], ids="".join
)
def test_an_option_that_would_be_ignored_is_refused(tmp_path, options):
    save_tiny(tmp_path)
    with pytest.raises(ValueError, match=f"; leave out --{''.join(options).replace('_', '-')}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()
