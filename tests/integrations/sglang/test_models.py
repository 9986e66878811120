"""Other families, small and random. Gemma 2 has windows and soft caps."""

import pytest

from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny

FLAGS = "--skip-tokenizer-init", "--max-running-requests=8", "--chunked-prefill-size=32"
# SGLang reads hidden_act, which the published configurations have and Transformers no longer writes.
GEMMA = {
    "hidden_act": "gelu_pytorch_tanh",
    "sliding_window": 6,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "query_pre_attn_scalar": 8,
}
FAMILIES = {
    "gemma2": GEMMA,
    "mistral": {"sliding_window": 6},
    # Only its second layer has the window.
    "qwen3": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_greedy_tokens(tmp_path, kind):
    model, prompts = save_tiny(tmp_path, kind, **FAMILIES[kind]), random_prompts(3, 20, 70)
    with serve(tmp_path, *FLAGS, "--dtype=float32", "--max-total-tokens=512") as server:
        assert server.tokens(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]


def test_bfloat16_chooses_tokens_that_are_nearly_the_best_in_float32(tmp_path):
    model, (prompt,) = save_tiny(tmp_path), random_prompts(20)
    with serve(tmp_path, *FLAGS, "--dtype=bfloat16", "--max-total-tokens=512") as server:
        on_device, on_host = (server.generate([prompt], 12, return_logprob=each)[0] for each in (False, True))
    for tokens in (on_device["output_ids"], on_host["output_ids"]):
        scores = logprobs(model, prompt + tokens[:-1])[-12:]
        # Logits of this size are multiples of 1/32 in bfloat16, and a random token is about 5 below the best.
        assert (scores.amax(1) - scores[range(12), tokens]).max() < 0.25
