"""`vllm serve` with a real chat model. It is in float32, where rounding does not decide between tokens."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.vllm_server import serve
from tests.integrations.vllm.models import CHAT_MODEL, greedy, logprobs

QUESTIONS = [
    "Why is the sky blue?",
    "Write a poem about rain.",
    "Explain what a compiler does, and why programmers need one.",
    "List five animals that live in Africa.",
    "Tell me a story.",
    "How do I boil an egg? I have never cooked before, so please go through every step.",
    "Describe the Moon.",
    "Write a Python function that reverses a string.",
]


@pytest.fixture(scope="module")
def server():
    """It fails at the end if any test has needed a program that the warm-up did not compile."""
    with serve(CHAT_MODEL, "--dtype=float32", "--max-model-len=1024", "--max-num-seqs=8") as started:
        (warm,) = started.device_stats()
        yield started
        (last,) = started.device_stats()
    assert last["launches"] > warm["launches"]
    assert (last["programs"], last["compiles"], last["fallbacks"]) == (warm["programs"], warm["compiles"], 0)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(CHAT_MODEL)


def chat(server, question, **options):
    options = {"temperature": 0, "max_tokens": 24, **options}
    return server.client.chat.completions.create(model=CHAT_MODEL, messages=conversation(question), **options)


def conversation(question):
    return [{"role": "user", "content": question}]


def expected_answer(model, tokenizer, question):
    prompt = tokenizer.apply_chat_template(conversation(question), add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(greedy(model, prompt, 24, eos_token_id=tokenizer.eos_token_id), skip_special_tokens=True)


def test_a_chat_gets_the_answer_of_transformers(server, model, tokenizer):
    question = "What is the capital of France?"
    (choice,) = chat(server, question).choices
    assert choice.message.content == expected_answer(model, tokenizer, question)
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"


def test_eight_clients_stream_at_once(server, model, tokenizer):
    together = threading.Barrier(len(QUESTIONS))

    def listen(question):
        together.wait()
        chunks = chat(server, question, stream=True)
        return [(time.monotonic(), text) for chunk in chunks if (text := chunk.choices[0].delta.content)]

    with ThreadPoolExecutor(len(QUESTIONS)) as clients:
        streams = list(clients.map(listen, QUESTIONS))
    answers = ["".join(text for _, text in stream) for stream in streams]
    assert answers == [expected_answer(model, tokenizer, question) for question in QUESTIONS]
    assert max(stream[0][0] for stream in streams) < min(stream[-1][0] for stream in streams), "they took turns"


def test_a_prompt_of_several_launches_and_then_its_cached_prefix(server, model, tokenizer):
    prompt = tokenizer.encode(" ".join(f"Shelf {number} holds {number * 7} books." for number in range(70)))
    assert len(prompt) > 700
    expected, hits = greedy(model, prompt, 8), server.metric("prefix_cache_hits_total")
    assert server.complete(prompt, 8).token_ids == expected
    assert server.complete(prompt + expected[:2], 6).token_ids == expected[2:]
    assert server.metric("prefix_cache_hits_total") - hits > 680


def test_a_step_is_three_launches_and_copies_no_cache(server, tokenizer):
    """The layers, the head, and the copy of the last step's tokens, which the first step lacks."""
    (before,) = server.device_stats()
    server.complete(tokenizer.encode("Once upon a time"), 10)
    (after,) = server.device_stats()
    assert (after["launches"] - before["launches"], after["host_reads"] - before["host_reads"]) == (29, 10)
    assert after["max_memory_allocated"] - after["memory_allocated"] < after["kv_cache_bytes"] / 10


def test_logprobs_of_the_prompt_and_of_the_answer(server, model, tokenizer):
    prompt = tokenizer.encode("The quick brown fox jumps over the lazy dog, and then it")
    choice = server.complete(prompt, 4, logprobs=3, prompt_logprobs=0)
    expected = logprobs(model, prompt + choice.token_ids[:-1])
    of_prompt = [row[str(token)]["logprob"] for row, token in zip(choice.prompt_logprobs[1:], prompt[1:], strict=True)]
    of_tokens = expected[range(len(expected)), prompt[1:] + choice.token_ids].tolist()
    assert of_prompt + choice.logprobs.token_logprobs == pytest.approx(of_tokens, abs=1e-3)
    best = [sorted(row.values(), reverse=True) for row in choice.logprobs.top_logprobs]
    torch.testing.assert_close(torch.tensor(best), expected[-4:].topk(3).values, atol=1e-3, rtol=0)


def test_a_prompt_of_one_token_has_no_logprobs(server, model):
    choice = server.complete([504], 2, logprobs=1, prompt_logprobs=1)
    assert choice.prompt_logprobs == [None]
    assert choice.token_ids == greedy(model, [504], 2)


def test_a_seed_repeats_a_random_answer(server, tokenizer):
    options = {"temperature": 1.2, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "presence_penalty": 0.5}
    first, again, other = (
        server.complete(tokenizer.encode("My favourite"), 12, seed=seed, **options).token_ids for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_json_schema_is_followed(server):
    fields = {"colour": {"enum": ["mauve", "ochre"]}, "ripe": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": schema}}
    answer = json.loads(
        chat(server, "Describe a plum.", response_format=wanted, max_tokens=64).choices[0].message.content
    )
    assert answer.keys() == fields.keys()
    assert answer["colour"] in ("mauve", "ochre")


def test_bad_and_abandoned_requests_leave_it_serving(server, model, tokenizer):
    with pytest.raises(openai.BadRequestError, match="1024"):
        server.complete([5] * 2000, 1)
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        server.complete([10**6], 1)
    with chat(server, "Tell me a very long story.", stream=True, max_tokens=500) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    prompt = tokenizer.encode("Two and two make")
    assert server.complete(prompt, 4).token_ids == greedy(model, prompt, 4)
