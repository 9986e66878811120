"""The models of these tests, and what Transformers makes of them on the CPU."""

import random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It is no multiple of 64, so vLLM pads it.
TINY_VOCABULARY = 500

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
