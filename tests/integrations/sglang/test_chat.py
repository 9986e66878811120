"""`sglang serve` with a real chat model. It is in float32, where rounding does not decide between tokens."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import CHAT_MODEL, greedy

ANSWER_LENGTH = 24
TOPICS = ["tides", "bread", "the history of the bicycle", "chess", "how bees find flowers", "glass", "Peru", "sleep"]


@pytest.fixture(scope="module")
def server():
    flags = "--context-length=1024", "--max-running-requests=8", "--max-total-tokens=8192", "--chunked-prefill-size=128"
    with serve(CHAT_MODEL, "--dtype=float32", *flags) as started:
        yield started


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(CHAT_MODEL)


@pytest.fixture(scope="module")
def answer_of_transformers(model, tokenizer):
    def answer(question):
        prompt = tokenizer.apply_chat_template(conversation(question), add_generation_prompt=True)["input_ids"]
        tokens = greedy(model, prompt, ANSWER_LENGTH, eos_token_id=tokenizer.eos_token_id)
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return answer


def conversation(question):
    return [{"role": "user", "content": question}]


def chat(server, question, **options):
    options = {"temperature": 0, "max_tokens": ANSWER_LENGTH, **options}
    return server.openai.chat.completions.create(model=CHAT_MODEL, messages=conversation(question), **options)


def test_a_chat_gets_the_answer_of_transformers(server, answer_of_transformers):
    question = "What is the capital of Italy?"
    (choice,) = chat(server, question).choices
    assert choice.message.content == answer_of_transformers(question)
    assert "Rome" in choice.message.content


def test_eight_clients_stream_at_once(server, answer_of_transformers):
    questions, together = [f"Write an essay on {topic}." for topic in TOPICS], threading.Barrier(len(TOPICS))

    def listen(question):
        together.wait()
        chunks = chat(server, question, stream=True)
        return [(time.monotonic(), text) for chunk in chunks if (text := chunk.choices[0].delta.content)]

    with ThreadPoolExecutor(len(questions)) as clients:
        streams = list(clients.map(listen, questions))
    assert ["".join(text for _, text in stream) for stream in streams] == list(map(answer_of_transformers, questions))
    assert max(stream[0][0] for stream in streams) < min(stream[-1][0] for stream in streams), "they took turns"


def test_a_prompt_of_several_chunks_and_then_its_cached_prefix(server, model, tokenizer):
    prompt = tokenizer.encode(" ".join(f"Room {number} has {number * 3} chairs." for number in range(40)))
    assert len(prompt) > 3 * 128
    expected = greedy(model, prompt, 8)
    assert server.tokens([prompt], 8) == [expected]
    (again,) = server.generate([prompt + expected[:2]], 6)
    assert again["output_ids"] == expected[2:]
    assert again["meta_info"]["cached_tokens"] > len(prompt) - 16


def test_a_step_is_two_launches_and_copies_no_cache(server, tokenizer):
    before = server.device_stats()
    server.tokens([tokenizer.encode("Long ago")], 10)
    after = server.device_stats()
    assert (after["launches"] - before["launches"], after["host_reads"] - before["host_reads"]) == (20, 10)
    assert after["max_memory_allocated"] - after["memory_allocated"] < after["kv_cache_bytes"] / 2


def test_a_json_schema_is_followed(server):
    schema = {"type": "object", "properties": {"sea": {"enum": ["Kara", "Ross"]}}, "required": ["sea"]}
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "place", "schema": schema | {"additionalProperties": False}},
    }
    (choice,) = chat(server, "Name a sea.", response_format=wanted, max_tokens=64).choices
    assert json.loads(choice.message.content) in ({"sea": "Kara"}, {"sea": "Ross"})


def test_bad_and_abandoned_requests_leave_it_serving(server, model, tokenizer):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.openai.completions.create(model=CHAT_MODEL, prompt=[5] * 2000)
    with pytest.raises(openai.BadRequestError, match="vocab"):
        server.openai.completions.create(model=CHAT_MODEL, prompt=[10**6])
    # This tokenizer adds no token of its own.
    assert "no tokens" in server.http.post("/generate", json={"text": ""}).text
    with chat(server, "Write a very long story.", stream=True, max_tokens=500) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    prompt = tokenizer.encode("Three and four make")
    assert server.tokens([prompt], 4) == [greedy(model, prompt, 4)]
