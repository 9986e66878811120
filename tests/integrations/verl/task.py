"""A made-up task for a tiny Llama: the prompt is a few digits, and each digit of the response should count one on."""

import itertools
import json
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

DIGITS = 6
RESPONSE_LENGTH = 4
_WORDS = [*map(str, range(DIGITS)), "<end>", "<pad>"]


def save(folder):
    """Writes the model with its tokenizer, and the prompts."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<pad>", chat_template=template
    )
    tokenizer.save_pretrained(folder / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "max_position_embeddings": 16}
    config = LlamaConfig(vocab_size=len(_WORDS), num_hidden_layers=1, bos_token_id=None, eos_token_id=DIGITS, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    generator = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as lines:
        for index in range(64):
            digits = generator.choices(_WORDS[:DIGITS], k=generator.randint(1, 3))
            row = {"data_source": "counting", "prompt": [{"role": "user", "content": " ".join(digits)}]}
            row |= {"reward_model": {"ground_truth": digits[-1]}, "extra_info": {"index": index}}
            print(json.dumps(row), file=lines)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    digits = map(int, [ground_truth, *solution_str.split()])
    return sum(later == (earlier + 1) % DIGITS for earlier, later in itertools.pairwise(digits)) / RESPONSE_LENGTH
