"""Chats with a Hugging Face model on device "tpu". Each line that you type is a turn; Ctrl-D ends it."""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
parser.add_argument("--max-new-tokens", type=int, default=128)
arguments = parser.parse_args()

torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to("tpu")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

turns = []
for line in filter(None, map(str.strip, sys.stdin)):
    turns.append({"role": "user", "content": line})
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt").to("tpu")
    tokens = model.generate(**prompt, max_new_tokens=arguments.max_new_tokens, streamer=streamer)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    turns.append({"role": "assistant", "content": answer})
