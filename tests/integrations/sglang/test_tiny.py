"""Scheduling and sampling, on a small random Llama, in one process and in two."""

import collections
import gzip
import json
import secrets

import pytest
import torch

from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import TINY_VOCABULARY, greedy, logprobs, random_prompts, save_tiny

ADMIN_KEY = secrets.token_hex()
FLAGS = (
    "--dtype=float32",
    "--skip-tokenizer-init",
    "--max-running-requests=12",
    "--enable-mixed-chunk",
    f"--admin-api-key={ADMIN_KEY}",
    # The scheduler admits more than this cache can hold.
    "--max-total-tokens=640",
    "--schedule-conservativeness=0.1",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny(folder)


@pytest.fixture(scope="module", params=[1, 2], ids=["one_process", "two_processes"])
def server(request, folder, model):
    with serve(folder, *FLAGS, f"--tp-size={request.param}") as each:
        yield each


def test_lengths_around_pages_and_buckets(server, model):
    prompts = random_prompts(1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 64, 129, 200)
    assert server.tokens(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]


def test_a_batch_that_is_cut_within_a_prompt(server, model):
    prompts = random_prompts(*[50] * 3, seed=1)
    assert server.tokens(prompts, 3) == [greedy(model, prompt, 3) for prompt in prompts]


def test_requests_that_outgrow_the_cache_are_retracted_and_resumed(server, model):
    prompts = random_prompts(*[28] * 12, seed=2)
    # With ignore_eos the scheduler would reserve all that they need.
    replies = server.generate(prompts, 40, [{"ignore_eos": False}] * 12)
    assert [each["output_ids"] for each in replies] == [greedy(model, each, 40, eos_token_id=2) for each in prompts]
    assert any(each["meta_info"]["num_retractions"] for each in replies)


def test_logprobs_of_the_prompts_and_of_the_answers(server, model):
    prompts = random_prompts(5, 140, seed=3)
    replies = server.generate(prompts, 4, return_logprob=True, logprob_start_len=0, top_logprobs_num=3)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens, scores = prompt + reply["output_ids"], reply["meta_info"]
        expected = logprobs(model, tokens[:-1])
        actual = [score for score, *_ in scores["input_token_logprobs"][1:] + scores["output_token_logprobs"]]
        assert actual == pytest.approx(expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-4)
        best = [[token for _, token, _ in row] for row in scores["output_top_logprobs"]]
        assert best == expected[-4:].topk(3).indices.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"top_k": 4},
        {"temperature": 0.8, "top_p": 0.3},
        {"min_p": 0.4},
        {"top_k": 6, "top_p": 0.25},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(server, model, options):
    (prompt,), options, draws = random_prompts(3, seed=4), {"temperature": 1, **options}, 400
    ordered, tokens = (logprobs(model, prompt)[-1] / options["temperature"]).softmax(0).sort(descending=True)
    ordered *= (
        (torch.arange(TINY_VOCABULARY) < options.get("top_k", TINY_VOCABULARY))
        & (ordered.cumsum(0) - ordered <= options.get("top_p", 2))
        & (ordered >= ordered[0] * options.get("min_p", 0))
    )
    chances = ordered / ordered.sum()
    drawn = collections.Counter(token for (token,) in server.tokens([prompt] * draws, 1, [options] * draws))
    counts = torch.tensor([drawn[token] for token in tokens.tolist()])
    assert counts[chances == 0].sum() == 0
    assert counts[chances > 0.05].all()
    # By the Dvoretzky-Kiefer-Wolfowitz bound, a right sampler fails this twice in 100,000 runs.
    assert (counts.cumsum(0) / draws - chances.cumsum(0)).abs().max() < 0.12


def test_scoring_without_generating(server, model):
    (prompt,) = random_prompts(20, seed=9)
    (reply,) = server.generate([prompt], 0, return_logprob=True, token_ids_logprob=[7, 8])
    (scores,) = reply["meta_info"]["output_token_ids_logprobs"]
    assert [score for score, *_ in scores] == pytest.approx(logprobs(model, prompt)[-1, 7:9].tolist(), abs=1e-4)


def test_a_repetition_penalty(server, model):
    (prompt,) = random_prompts(4, seed=7)
    (varied,) = server.tokens([prompt], 60, [{"repetition_penalty": 2}])
    assert len(set(greedy(model, prompt, 60))) < len(set(varied)) == 60


def test_greedy_requests_beside_random_ones(server, model):
    prompts = random_prompts(*[6] * 10, seed=5)
    tokens = server.tokens(prompts, 10, [{}, {"temperature": 3}] * 5)
    is_greedy = [ours == greedy(model, prompt, 10) for prompt, ours in zip(prompts, tokens, strict=True)]
    assert is_greedy == [True, False] * 5


def test_ranks_draw_alike(server, model):
    """Were it otherwise, each would fill its part of the cache from another token."""
    (prompt,) = random_prompts(4, seed=6)
    (tokens,) = server.tokens([prompt], 40, [{"temperature": 2}])
    (reply,) = server.generate([prompt + tokens], 8)
    assert reply["meta_info"]["cached_tokens"] == 32
    assert reply["output_ids"] == greedy(model, prompt + tokens, 8)


def test_penalties_biases_and_seeds(server, model):
    (prompt,) = random_prompts(4, seed=7)
    options = [{"frequency_penalty": 2, "presence_penalty": 2}, {"logit_bias": {"77": 100}}]
    varied, biased = server.tokens([prompt] * 2, 60, options)
    assert len(set(greedy(model, prompt, 60))) < len(set(varied)) == 60
    assert biased == [77] * 60
    first, again, other = server.tokens([prompt] * 3, 10, [{"temperature": 1, "sampling_seed": n} for n in (1, 1, 2)])
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("beam_width", {"input_ids": [5, 6], "sampling_params": {"beam_width": 2, "max_new_tokens": 2}}),
        ("vocab", {"input_ids": [5, 10**6]}),
        ("vocab", {"input_ids": [5, -1]}),
        ("input_embeds", {"input_embeds": [[0.5] * 64]}),
        ("no tokens", {"input_ids": [[5], []]}),
        ("images", {"input_ids": [5, 6], "image_data": "data:image/png;base64,AAAA"}),
        ("support bidir_prefix_len", {"input_ids": [5, 6], "bidir_prefix_len": 1}),
        ("support return_hidden_states", {"input_ids": [5, 6], "return_hidden_states": True}),
        ("return_routed_experts", {"input_ids": [5, 6], "return_routed_experts": True}),
        ("radix", {"input_ids": [5, 6], "token_indices_to_pool": [1], "sampling_params": {"max_new_tokens": 0}}),
    ],
)
def test_a_request_that_it_cannot_answer_is_refused(server, name, fields):
    reply = server.http.post("/generate", json=fields)
    assert reply.status_code == 400
    assert name in reply.text


def test_a_profile_has_the_devices_programs(server, tmp_path):
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    # The reason is only in the server's log. SGLang's answer to an exception also closes the connection.
    refused = server.http.post("/start_profile", json={"activities": ["MEM"]}, headers=admin | {"Connection": "close"})
    assert refused.status_code == 500
    options = {"output_dir": str(tmp_path), "with_stack": False}
    server.http.post("/start_profile", json=options, headers=admin).raise_for_status()
    server.tokens(random_prompts(5), 2)
    server.http.post("/stop_profile", headers=admin).raise_for_status()
    (trace,) = tmp_path.glob("*TP-0*.trace.json.gz")
    assert any(each.get("cat") == "kernel" for each in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])


def test_new_weights_are_used(server, model, folder, tmp_path):
    other, (prompt,) = save_tiny(tmp_path), random_prompts(9, seed=8)
    with torch.no_grad():
        other.lm_head.weight.neg_()
        other.model.layers[0].mlp.up_proj.weight.neg_()
    other.save_pretrained(tmp_path)
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    for weights, place in ((other, tmp_path), (model, folder)):
        server.assert_warm()
        server.http.post("/update_weights_from_disk", json={"model_path": str(place)}, headers=admin).raise_for_status()
        # The copies into the weights may compile. The steps after them may not.
        server.warm = server.device_stats()
        assert server.tokens([prompt], 6) == [greedy(weights, prompt, 6)]
