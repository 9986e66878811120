"""Other families, small and random. Gemma 2 has windows and soft caps."""

import pytest

from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import greedy, random_prompts, save_tiny

FLAGS = "--dtype=float32", "--skip-tokenizer-init", "--max-running-requests=8", "--chunked-prefill-size=32"
# SGLang reads hidden_act, which the published configurations have and Transformers no longer writes.
GEMMA = {
    "hidden_act": "gelu_pytorch_tanh",
    "sliding_window": 6,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "query_pre_attn_scalar": 8,
}


@pytest.mark.parametrize(("kind", "changes"), [("qwen3", {}), ("gemma2", GEMMA)], ids=["qwen3", "gemma2"])
def test_greedy_tokens(tmp_path, kind, changes):
    model, prompts = save_tiny(tmp_path, kind, **changes), random_prompts(3, 20, 70)
    with serve(tmp_path, *FLAGS, "--max-total-tokens=512") as server:
        assert server.tokens(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
