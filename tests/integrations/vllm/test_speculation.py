"""Speculative decoding, which must change no answer."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from systolic.integrations.vllm import versions
from tests.integrations.vllm.engines import checked_for_h100, complete, metric, tokens_of, warm_engine
from tests.integrations.vllm.models import CHAT_MODEL, greedy, logprobs, random_prompts, save_tiny

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def drafted_by(folder, **options):
    return {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 3, **options}


def acceptance(llm):
    return metric(llm, "spec_decode_num_accepted_tokens") / metric(llm, "spec_decode_num_draft_tokens")


def save_blurred(model, folder):
    """A draft that is often right."""
    draft = save_tiny(folder)
    for weight, original in zip(draft.parameters(), model.parameters(), strict=True):
        weight.data = original.data + 0.01 * torch.randn_like(original)
    draft.save_pretrained(folder)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_answers_and_distributions_are_unchanged(tmp_path, method):
    model = save_tiny(tmp_path / "target")
    save_blurred(model, tmp_path / "draft")
    prompts = random_prompts(30, 3, 45, 17, 60, 9, 33, 88)
    # A low repetition penalty makes the model repeat itself, and depends on each draft before it.
    penalties = [1, 0.5] * 4
    options = {"max_model_len": 128, "num_gpu_blocks_override": 14, "disable_log_stats": False}
    speculation = NGRAM if method == "ngram" else drafted_by(tmp_path / "draft")
    with checked_for_h100(), warm_engine(tmp_path / "target", speculative_config=speculation, **options) as llm:
        outputs = complete(llm, prompts, 40, [{"repetition_penalty": each, "logprobs": 1} for each in penalties])
        assert metric(llm, "num_preemptions") > 0
        assert 0.05 < acceptance(llm) < 1
        # Only its last token is not cached, so the scheduler pads it with drafts of -1.
        (cached,) = tokens_of(complete(llm, [prompts[6]], 5))
        (again,) = complete(llm, [prompts[6]], 5)
        # The second token is chosen in a step with drafts, and the third after a draft that was accepted.
        few, accepted = [10, 20], metric(llm, "spec_decode_num_accepted_tokens")
        sampled = [{"temperature": 2, "allowed_token_ids": few, "seed": seed} for seed in range(400)]
        start = [10, 20, 20, 10, 10]
        drawn = tokens_of(complete(llm, [start] * 400, 3, sampled))
        if method == "ngram":
            assert metric(llm, "spec_decode_num_accepted_tokens") - accepted > 100
        warm = [{"temperature": 0.4, "seed": seed} for seed in range(4)]
        seeded = tokens_of(complete(llm, prompts[:4], 30, warm))

    for output, prompt, penalty in zip(outputs, prompts, penalties, strict=True):
        (answer,), expected = output.outputs, greedy(model, prompt, 40, repetition_penalty=penalty)
        assert list(answer.token_ids) == expected
        scores = [row[token].logprob for row, token in zip(answer.logprobs, expected, strict=True)]
        assert scores == pytest.approx(
            logprobs(model, prompt + expected[:-1])[-40:][range(40), expected].tolist(), abs=1e-3
        )
    assert again.num_cached_tokens == 32
    assert tokens_of([again]) == [cached] == [greedy(model, prompts[6], 5)]
    for answer in torch.cartesian_prod(*[torch.tensor(few)] * 3).tolist():
        shares = (logprobs(model, start + answer[:-1])[-3:, few] / 2).softmax(1)
        expected = 400 * shares[range(3), [few.index(token) for token in answer]].prod()
        assert abs(drawn.count(answer) - expected) <= 4 * expected.sqrt() + 1
    with warm_engine(tmp_path / "target", **options) as llm:
        assert tokens_of(complete(llm, prompts[:4], 30, warm)) == seeded


def test_a_draft_that_equals_its_target_is_always_accepted(tmp_path):
    """So its cache is right, across chunks, shared prefixes and launches."""
    model, (prefix, *endings) = save_tiny(tmp_path), random_prompts(50, 1, 7, 20, 33)
    prompts = [prefix + ending for ending in endings]
    with warm_engine(tmp_path, [8], speculative_config=drafted_by(tmp_path), disable_log_stats=False) as llm:
        assert tokens_of(complete(llm, prompts, 21)) == [greedy(model, prompt, 21) for prompt in prompts]
        assert acceptance(llm) == 1


def test_a_draft_of_other_sizes_and_a_shorter_context(tmp_path):
    # vLLM 0.36 shortens the target's context to the draft's.
    model, prompts = save_tiny(tmp_path / "target"), random_prompts(*((5, 25, 50) if versions.IS_OLDER else (5, 12)))
    save_tiny(tmp_path / "draft", "qwen3", num_hidden_layers=1, head_dim=8, max_position_embeddings=32)
    with warm_engine(
        tmp_path / "target", speculative_config=drafted_by(tmp_path / "draft"), disable_log_stats=False
    ) as llm:
        assert tokens_of(complete(llm, prompts, 20)) == [greedy(model, prompt, 20) for prompt in prompts]
        assert metric(llm, "spec_decode_num_draft_tokens") > 0


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    save_tiny(tmp_path / "target"), save_tiny(tmp_path / "draft", vocab_size=400)
    with pytest.raises(ValueError, match="vocabulary"):
        EngineArgs(
            str(tmp_path / "target"), skip_tokenizer_init=True, speculative_config=drafted_by(tmp_path / "draft")
        ).create_engine_config()


def test_the_chat_model_copies_a_text_and_follows_a_schema():
    text = "The old lighthouse keeper counted the ships every night, and wrote their names in a green book."
    prompt = AutoTokenizer.from_pretrained(CHAT_MODEL).encode(f"{text} {text} The old")
    schema = {"type": "array", "items": {"enum": ["mauve", "ochre"]}, "minItems": 4, "maxItems": 4}
    listing = SamplingParams(temperature=0, max_tokens=60, structured_outputs=StructuredOutputsParams(json=schema))
    options = {"max_model_len": 256, "max_num_seqs": 2, "skip_tokenizer_init": False, "disable_log_stats": False}
    with warm_engine(CHAT_MODEL, [8], speculative_config=NGRAM, **options) as llm:
        (tokens,) = tokens_of(complete(llm, [prompt], 16))
        assert acceptance(llm) > 0.5
        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        outputs = llm.generate(['["mauve", "ochre", "red", "blue"] again: ', "Colours: "], listing, use_tqdm=False)
        assert metric(llm, "spec_decode_num_accepted_tokens") > accepted
    assert tokens == greedy(AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32), prompt, 16)
    for output in outputs:
        assert [colour in ("mauve", "ochre") for colour in json.loads(output.outputs[0].text)] == [True] * 4
