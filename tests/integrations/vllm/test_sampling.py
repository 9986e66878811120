"""Each option of a request, against its definition on the logits of Transformers."""

import itertools
import math

import pytest
import torch

from tests.integrations.vllm.engines import complete, engine, tokens_of
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny
from tests.support import counted

(PROMPT,) = random_prompts(7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny(folder)


@pytest.fixture(scope="module")
def llm(folder, model):
    with engine(folder, max_num_seqs=32, max_num_batched_tokens=128) as started, counted() as growth:
        yield started
    assert growth["programs"] == 0


def distribution(scores, temperature, min_p=0, top_k=None, top_p=math.inf):
    shares, order = (scores.double() / temperature).softmax(0).sort(descending=True)
    shares[shares < min_p * shares[0]] = 0
    shares[top_k or len(shares) :] = 0
    shares[shares.cumsum(0) - shares >= top_p * shares.sum()] = 0
    return (shares / shares.sum())[order.argsort()]


# It comes first, as the engine that the others share must see no compile.
def test_processed_logprobs_are_those_of_the_distribution(folder, model):
    options = [{"temperature": 0.7, "top_k": 4}, {"temperature": 0.02}, {"temperature": 1, "top_p": 0.3}]
    # In float32, the weights of all but the best token underflow.
    options.append({"temperature": 0.01, "top_k": 15})
    sizes = {"compile_sizes": [8]}
    with engine(folder, logprobs_mode="processed_logprobs", compilation_config=sizes) as llm:
        outputs = complete(llm, [PROMPT] * 4, 1, [each | {"logprobs": 20} for each in options])
    for output, each in zip(outputs, options, strict=True):
        (row,), expected = output.outputs[0].logprobs, distribution(logprobs(model, PROMPT)[-1], **each).log()
        scores = {token: score.logprob for token, score in row.items()}
        assert scores == pytest.approx({token: float(expected[token]) for token in scores}, abs=1e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.5},
        {"temperature": 2, "top_k": 5},
        {"temperature": 0.8, "top_p": 0.3},
        {"temperature": 1, "min_p": 0.3},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.6, "min_p": 0.1},
    ],
    ids="-".join,
)
def test_draws_follow_the_distribution(llm, model, options):
    draws, expected = 1000, distribution(logprobs(model, PROMPT)[-1], **options)
    *drawn, (likeliest,) = tokens_of(complete(llm, [PROMPT] * (draws + 1), 1, [options] * draws + [{}]))
    counts = torch.tensor(drawn).flatten().bincount(minlength=len(expected))
    assert likeliest == expected.argmax()
    assert not counts[expected == 0].any()
    assert ((counts - draws * expected).abs() <= 4 * (draws * expected).sqrt() + 2).all()


def test_a_seed_does_not_depend_on_the_batch(llm):
    seeded, unseeded = {"temperature": 1, "seed": 5}, {"temperature": 1}
    (alone,) = tokens_of(complete(llm, [PROMPT], 12, [seeded]))
    first, among, last = tokens_of(complete(llm, [PROMPT] * 3, 12, [unseeded, seeded, unseeded]))
    assert first != among == alone != last != first


def greedy_with(model, edit, count):
    tokens = []
    for _ in range(count):
        tokens.append(int(edit(logprobs(model, PROMPT + tokens)[-1], tokens).argmax()))
    return tokens


def test_penalties_and_constraints(llm, model):
    count = 40
    plain = greedy(model, PROMPT, count)

    def penalize(scores, tokens):
        counts = torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(scores))
        return scores + 1.5 * (counts > 0) - 0.6 * counts

    def raised(amounts):
        return lambda scores, _: scores.index_add(0, torch.tensor([*amounts]), torch.tensor([*amounts.values()]))

    biases, allowed = {plain[0]: -50.0, 77: 3.0}, [10, 200, 499]
    forbidden = {token: -math.inf for token in range(model.config.vocab_size) if token not in allowed}
    cases = [
        ({"repetition_penalty": 0.6}, greedy(model, PROMPT, count, repetition_penalty=0.6)),
        ({"presence_penalty": -1.5, "frequency_penalty": 0.6}, greedy_with(model, penalize, count)),
        ({"logit_bias": biases}, greedy_with(model, raised(biases), count)),
        ({"allowed_token_ids": allowed}, greedy_with(model, raised(forbidden), count)),
        (
            {"stop_token_ids": [plain[2]], "min_tokens": 5},
            greedy(model, PROMPT, count, eos_token_id=plain[2], min_new_tokens=5),
        ),
    ]
    assert all(tokens not in (plain, plain[:3]) for _, tokens in cases)
    options, expected = zip(*cases, ({}, plain), strict=True)
    assert tokens_of(complete(llm, [PROMPT] * len(options), count, options)) == list(expected)


def test_a_lone_request_takes_stages_in_any_combination(llm):
    stages = [{"allowed_token_ids": [10, 200]}, {"repetition_penalty": 1.3}, {"temperature": 1, "top_k": 2}]
    with counted() as growth:
        for first, second in itertools.combinations(stages, 2):
            complete(llm, [PROMPT], 2, [first | second | {"logprobs": 1}])
    assert growth["programs"] == 0


def test_logprobs_of_the_best_and_of_listed_tokens(llm, model):
    expected = logprobs(model, PROMPT)[-1]
    order = expected.argsort(descending=True).tolist()
    options = [{"logprobs": 4}, {}, {"logprob_token_ids": [7, 300]}, {"logprobs": 0, "allowed_token_ids": [order[9]]}]
    best, none, listed, forced = (each.outputs[0].logprobs for each in complete(llm, [PROMPT] * 4, 1, options))
    assert none is None
    for (row,), tokens in ((best, order[:4]), (listed, [order[0], 7, 300]), (forced, [order[9]])):
        scores = {token: each.logprob for token, each in row.items()}
        assert scores == pytest.approx({token: float(expected[token]) for token in tokens}, abs=1e-4)
    assert forced[0][order[9]].rank == 10
