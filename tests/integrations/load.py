"""Many clients at once, some of whom hang up or send too much. No answer may be wrong, and nothing may compile or leak.

Run it in the environment that `make integration-vllm` or `make integration-sglang` makes. Other flags go to
the server.
"""

import argparse
import collections
import contextlib
import importlib
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, NEW_TOKENS, PROMPTS = 256, 24, 64
# It holds neither all the prompts nor all the clients, so pages are evicted and requests are preempted.
CACHE_TOKENS = 3072
# Between logits that are closer than this, rounding may decide.
TIE = 1e-2
# The allocator and Python's own caches settle slowly. The device's memory gets no such allowance.
HOST_GROWTH = 0.02
PATIENCE_SECONDS = 900


@contextlib.contextmanager
def vllm(model, clients, flags):
    """Yields the server's address, and a function that gives each rank's statistics."""
    from benchmarks.vllm_server import serve

    sizes = f"--max-model-len={CONTEXT}", f"--max-num-seqs={clients}"
    cache = "--block-size=16", f"--num-gpu-blocks-override={CACHE_TOKENS // 16}"
    with serve(model, "--dtype=float32", *sizes, *cache, *flags) as server:
        yield server.url, server.device_stats


@contextlib.contextmanager
def sglang(model, clients, flags):
    from tests.integrations.sglang.servers import serve

    sizes = f"--context-length={CONTEXT}", f"--max-running-requests={clients}", f"--max-total-tokens={CACHE_TOKENS}"
    with serve(model, "--dtype=float32", *sizes, *flags) as server:
        yield str(server.http.base_url), lambda: [server.device_stats()]


SERVERS = {"vllm": vllm, "sglang": sglang}


@torch.no_grad()
def cases_for(name, tokenizer):
    """Prompts and the answers of Transformers. A prompt begins to repeat itself, which a trained model continues."""
    model, generator = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), random.Random(0)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [token for token, text in enumerate(texts) if text.isascii() and text.strip().isalnum()]
    openings, cases = [generator.choices(words, k=length) for length in (0, 5, 16, 50)], []
    for opening in openings * (PROMPTS // len(openings) // 8):
        length = generator.randint(20, 90)
        bodies = [generator.choices(words, k=length) for _ in range(8)]
        prompts = torch.tensor([opening + body + body[:4] for body in bodies])
        result = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        margins = -torch.stack(result.logits, 1).topk(2).values.diff()[:, :, 0]
        for prompt, tokens, margin in zip(prompts.tolist(), result.sequences.tolist(), margins, strict=True):
            answer = []
            for token, lead in zip(tokens[len(prompt) :], margin, strict=True):
                # Answers are compared as text, which must then be the same however it is cut.
                if lead < TIE or not texts[token].isascii() or token in tokenizer.all_special_ids:
                    break
                answer.append(token)
            if answer:
                cases.append((prompt, answer))
    return cases


class Client:
    def __init__(self, http, model, tokenizer, cases, seed):
        self._http, self._model, self._tokenizer, self._cases = http, model, tokenizer, cases
        self._random, self.counts, self.faults = random.Random(seed), collections.Counter(), []

    def run_until(self, deadline):
        while time.monotonic() < deadline:
            self.ask(self._random.choices(["whole", "streamed", "cancelled", "too long"], [4, 3, 2, 1])[0])

    def ask(self, kind, case=None):
        prompt, answer = case or self._random.choice(self._cases)
        given = self._random.randrange(len(answer) // 2 + 1)
        expected = self._tokenizer.decode(answer[given:]).strip()
        # So small a top_p leaves one token, which is then drawn as a random one is.
        options = self._random.choice([{"temperature": 0}] * 3 + [{"temperature": 0.8, "top_p": 1e-6}])
        body = {"model": self._model, "prompt": prompt + answer[:given], "max_tokens": len(answer) - given, **options}
        try:
            if kind == "too long":
                reply = self._http.post(
                    "/v1/completions", json=body | {"prompt": prompt * (CONTEXT // len(prompt) + 1)}
                )
                text, is_right = (
                    reply.text,
                    reply.status_code == httpx.codes.BAD_REQUEST and "context length" in reply.text,
                )
            elif kind == "cancelled":
                # It would have gone on long after it hangs up, which may be before its first token.
                longer = {"max_tokens": CONTEXT - len(body["prompt"]) - 8, "ignore_eos": True}
                text = self._stream(body | longer, self._random.randrange(4))
                is_right = text[: len(expected)] == expected[: len(text)]
            else:
                text = self._stream(body, None) if kind == "streamed" else self._whole(body)
                is_right = text == expected
                self.counts["tokens"] += body["max_tokens"]
        except (httpx.HTTPError, LookupError) as error:
            text, is_right = repr(error), False
        self.counts[kind] += 1
        if not is_right:
            self.faults.append(f"a request that was {kind} got {text!r}, where the answer is {expected!r}")

    def _whole(self, body):
        return self._http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"].strip()

    def _stream(self, body, most_chunks):
        chunks = []
        with self._http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            lines = reply.raise_for_status().iter_lines()
            while len(chunks) != most_chunks and (line := next(lines, "data: [DONE]")) != "data: [DONE]":
                if line:
                    chunks.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
        return "".join(chunks).strip()


def faults_between(warm, settled, last):
    """Each is a list of the ranks' statistics."""
    for rank, (first, before, after) in enumerate(zip(warm, settled, last, strict=True)):
        for key in ("programs", "compiles", "fallbacks"):
            if after[key] != first[key]:
                yield f"rank {rank}'s {key} went from {first[key]} to {after[key]}"
        if after["memory_allocated"] > before["memory_allocated"]:
            yield f"rank {rank}'s memory went from {before['memory_allocated']} to {after['memory_allocated']} bytes"


def run(server, model=CHAT_MODEL, seconds=600, client_count=64, flags=()):
    """Returns the counts of requests, and what went wrong. Memory is measured from the end of the first fifth."""
    # It prepares the environment, which in SGLang's case Transformers needs too.
    importlib.import_module(f"tests.integrations.{server}")
    tokenizer = AutoTokenizer.from_pretrained(model)
    cases, states = cases_for(model, tokenizer), []
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    with (
        SERVERS[server](model, client_count, flags) as (url, device_stats),
        httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, limits=limits, trust_env=False) as http,
        ThreadPoolExecutor(client_count) as pool,
    ):
        clients = [Client(http, model, tokenizer, cases, seed) for seed in range(client_count)]
        warm = device_stats()
        for share in (0.2, 0.8):
            deadline = time.monotonic() + share * seconds
            list(pool.map(Client.run_until, clients, [deadline] * client_count))
            # A server keeps the tensors of its last step, so both parts end with the steps of a lone client.
            clients[0].ask("whole", max(cases, key=lambda case: len(case[1])))
            resident = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
            states.append((device_stats(), resident))
            on_device = sum(rank["memory_allocated"] for rank in states[-1][0])
            print(f"After {share * seconds:.0f} s more: {on_device} bytes on the device, {resident >> 20} MiB resident")
    (settled, before), (last, after) = states
    faults = [*(fault for client in clients for fault in client.faults), *faults_between(warm, settled, last)]
    if after > before * (1 + HOST_GROWTH):
        faults.append(f"the server's resident memory went from {before >> 20} to {after >> 20} MiB")
    return sum((client.counts for client in clients), collections.Counter()), faults


def main():
    parser = argparse.ArgumentParser("python -m tests.integrations.load", description=__doc__, allow_abbrev=False)
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    arguments, flags = parser.parse_known_args()
    if arguments.seconds <= 0 or arguments.clients < 1:
        parser.error("--seconds and --clients must be positive")
    counts, faults = run(arguments.server, arguments.model, arguments.seconds, arguments.clients, flags)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())))
    print(f"{len(faults)} faults", *faults[:20], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
