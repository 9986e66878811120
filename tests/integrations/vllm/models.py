"""The models of these tests, and what Transformers makes of them on the CPU."""

import copy
import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It is no multiple of 64, so vLLM pads it.
TINY_VOCABULARY = 500

YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "rope_theta": 1e4,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": False},
    # A shared expert with a gate.
    "qwen2_moe": {"num_experts": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
    # Latent attention, a dense layer, and then shared experts and a choice among groups.
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 8,
        "q_lora_rank": 24,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        # The published configurations have these, which the servers read and Transformers does not write.
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
    },
    # Sinks, windows, and experts with biases.
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
        "rope_parameters": YARN,
        "swiglu_limit": 7.0,
    },
}

# OpenMP's threads spin while they wait for a core that the server is using.
torch.set_num_threads(1)


def save_tiny(folder, kind="llama", **changes):
    """Returns the model. Its weights are large enough for every earlier token to matter."""
    sizes = {
        "vocab_size": TINY_VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
    }
    config = AutoConfig.for_model(kind, initializer_range=0.2, bos_token_id=1, eos_token_id=2, **sizes | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    return model


def save_mixture(folder, kind, seed=0, **changes):
    """Its biases and sinks are random too. SGLang keeps sinks in bfloat16, so that holds these exactly."""
    model = save_tiny(folder, kind, **copy.deepcopy(MIXTURES[kind]) | changes)
    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "sinks")):
            tensor.copy_(torch.randn_like(tensor).mul(2 if name.endswith("sinks") else 0.2).bfloat16())
        elif tensor.dim() > 1:
            tensor.normal_(std=0.2)
    model.save_pretrained(folder)
    return model


def round_cache(model, dtype):
    """Makes the model keep its keys and values in that dtype."""

    class Cache(DynamicCache):
        def update(self, keys, values, *arguments, **keywords):
            return super().update(*(each.to(dtype).to(each.dtype) for each in (keys, values)), *arguments, **keywords)

    def replace_cache(_model, arguments, keywords):
        # Transformers has renamed the argument, and ignores the old name if it gets both.
        (name,) = keywords.keys() & {"cache", "past_key_values"}
        return arguments, keywords | {name: Cache()}

    model.model.register_forward_pre_hook(replace_cache, with_kwargs=True)


def assert_greedy(model, prompt, tokens, scores, tolerance=1e-3):
    """Each token is the likeliest after those before it, and has that logprob."""
    expected = logprobs(model, prompt + tokens[:-1])[-len(tokens) :]
    assert tokens == expected.argmax(1).tolist()
    torch.testing.assert_close(torch.tensor(scores), expected.amax(1), atol=tolerance, rtol=0)


def random_prompts(*lengths, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(3, TINY_VOCABULARY), k=length) for length in lengths]


def greedy(model, prompt, count, **options):
    """Exactly `count` tokens, unless the options name a token to end on."""
    batch, options = torch.tensor([prompt]), {"eos_token_id": None, "pad_token_id": 0, **options}
    tokens = model.generate(
        batch, attention_mask=torch.ones_like(batch), max_new_tokens=count, do_sample=False, **options
    )
    return tokens[0, len(prompt) :].tolist()


@torch.no_grad()
def logprobs(model, tokens):
    """Row i is for the token after `tokens[i]`."""
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(1)
