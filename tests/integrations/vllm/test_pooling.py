"""Embeddings and classifiers, against Transformers."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, BertConfig
from vllm import PoolingParams
from vllm.config import PoolerConfig

from benchmarks.vllm_server import serve
from tests.integrations.vllm.engines import checked_for_h100, engine, metric, warm_engine
from tests.integrations.vllm.models import TINY_VOCABULARY, random_prompts, save_tiny
from tests.integrations.vllm.words import word_tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def hidden_states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0]


def encode(llm, prompts, params, task="embed"):
    outputs = llm.encode([{"prompt_token_ids": each} for each in prompts], params, pooling_task=task, use_tqdm=False)
    return [output.outputs.data for output in outputs]


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def folder(tmp_path):
    """vLLM embeds nothing without a tokenizer."""
    word_tokenizer(TINY_VOCABULARY).save_pretrained(tmp_path)
    return tmp_path


def test_a_decoder_embeds_by_its_last_token(folder):
    model, (prefix, *others) = save_tiny(folder, "qwen3"), random_prompts(40, 1, 5, 16, 70, 33)
    prompts = [*others, prefix, prefix + others[1], prefix[:32]]
    states = [hidden_states(model, prompt)[-1] for prompt in prompts]
    options = {"runner": "pooling", "hf_overrides": {"is_matryoshka": True}, "disable_log_stats": False}
    with checked_for_h100(), warm_engine(folder, skip_tokenizer_init=False, **options) as llm:
        assert_near(encode(llm, prompts, PoolingParams()), [F.normalize(each, dim=0) for each in states])
        assert metric(llm, "prefix_cache_hits") > 0
        mixed = [
            PoolingParams(dimensions=10),
            PoolingParams(use_activation=False),
            PoolingParams(dimensions=3, use_activation=False),
        ]
        assert_near(encode(llm, prompts[:3], mixed), [F.normalize(states[0][:10], dim=0), states[1], states[2][:3]])


def test_a_decoder_averages_across_launches(folder):
    model, prompts = save_tiny(folder), random_prompts(3, 50, 17, 100)
    options = {"runner": "pooling", "pooler_config": PoolerConfig(pooling_type="MEAN"), "max_num_batched_tokens": 256}
    with warm_engine(folder, skip_tokenizer_init=False, **options) as llm:
        actual = encode(llm, prompts, PoolingParams(use_activation=False))
    assert_near(actual, [hidden_states(model, prompt).mean(0) for prompt in prompts])


@pytest.mark.parametrize(
    ("pooler", "options", "cause"),
    [
        ({"pooling_type": "MEAN"}, {"enable_prefix_caching": True}, "the prefix cache with any pooling but LAST"),
        ({"task": "token_embed"}, {}, "the pooling task token_embed"),
    ],
)
def test_pooling_that_it_would_get_wrong_is_refused(tmp_path, pooler, options, cause):
    save_tiny(tmp_path)
    options = {"runner": "pooling", "pooler_config": PoolerConfig(**pooler), "max_num_batched_tokens": 256, **options}
    with pytest.raises(ValueError, match=f"does not support {cause}"), engine(tmp_path, **options):
        pass


def test_a_bert_classifies_pairs_of_texts(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=TINY_VOCABULARY, max_position_embeddings=64, initializer_range=0.3, num_labels=3, **sizes
    )
    torch.manual_seed(0)
    model, prompts = AutoModelForSequenceClassification.from_config(config).eval(), random_prompts(64, 2, 30, 9, 40)
    model.save_pretrained(tmp_path)
    params = [PoolingParams(extra_kwargs={"compressed_token_type_ids": len(each) // 2}) for each in prompts]
    with checked_for_h100(), warm_engine(tmp_path, max_num_batched_tokens=256) as llm:
        actual = encode(llm, prompts, params, "classify")
    for scores, prompt in zip(actual, prompts, strict=True):
        kinds = (torch.arange(len(prompt)) >= len(prompt) // 2).long()
        assert_near(scores, model(torch.tensor([prompt]), token_type_ids=kinds[None]).logits[0].softmax(0).detach())


def test_a_server_embeds_sentences():
    texts = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Interest rates rose again. " * 30, "Hi"]
    flags = "--dtype=float32", "--max-num-seqs=8", '--compilation-config={"compile_sizes": [32, 256]}'
    with serve(EMBEDDER, *flags) as server:
        (warm,) = server.device_stats()
        actual = torch.tensor(
            [each.embedding for each in server.client.embeddings.create(model=EMBEDDER, input=texts).data]
        )
        assert server.device_stats()[0]["programs"] == warm["programs"]
    model, tokenizer = AutoModel.from_pretrained(EMBEDDER), AutoTokenizer.from_pretrained(EMBEDDER)
    assert_near(
        actual, F.normalize(torch.stack([hidden_states(model, tokenizer.encode(text)).mean(0) for text in texts]))
    )
    assert actual[0] @ actual[1] > 0.5 > actual[0] @ actual[2]
