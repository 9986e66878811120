"""LoRA adapters, against PEFT."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.lora.request import LoRARequest

from benchmarks.vllm_server import Server, serve
from systolic.integrations.vllm import versions
from tests.integrations.quantized import awq, save_quantized
from tests.integrations.vllm.engines import checked_for_h100, complete, metric, tokens_of, warm_engine
from tests.integrations.vllm.models import CHAT_MODEL, greedy, logprobs, random_prompts, save_mixture, save_tiny

KINDS = {
    "every": {"r": 8, "target_modules": "all-linear"},
    "some": {"r": 3, "lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"]},
    "ends": {"r": 4, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
}
OPTIONS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8}
# vLLM 0.36 adapts the embeddings and the head only if it is asked to, and then gives no logprobs of a prompt.
WITH_ENDS = OPTIONS | ({} if versions.IS_OLDER else {"enable_lora_embedding_modules": True})


def save_adapter(model, folder, seed=0, spread=0.1, **options):
    """Returns the model with it."""
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**options)).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data = torch.randn(weight.shape, generator=generator) * spread
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lora")


@pytest.fixture(scope="module")
def models(folder):
    base = save_tiny(folder / "base")
    return {"base": base} | {name: save_adapter(base, folder / name, **options) for name, options in KINDS.items()}


def request_for(folder, name):
    return None if name == "base" else LoRARequest(name, 1 + list(KINDS).index(name), str(folder / name))


def expected_of(models, prompts, count):
    """Every model's name for every prompt, those prompts, and the answers, which all differ."""
    names, repeated = list(models) * len(prompts), [prompt for prompt in prompts for _ in models]
    answers = [greedy(models[name], prompt, count) for name, prompt in zip(names, repeated, strict=True)]
    assert len(set(map(tuple, answers))) == len(answers)
    return names, repeated, answers


def test_adapters_share_batches_and_take_turns_in_the_slots(folder, models):
    names, prompts, expected = expected_of(models, random_prompts(3, 40, 21), 12)
    adapters = [request_for(folder, name) for name in names]
    with checked_for_h100(), warm_engine(folder / "base", **WITH_ENDS) as llm:
        core = llm.llm_engine
        assert tokens_of(complete(llm, prompts, 12, adapters=adapters)) == expected
        assert len(core.list_loras()) == 2
        # Now their prefixes are cached, each under its own adapter.
        assert tokens_of(complete(llm, prompts[::-1], 12, adapters=adapters[::-1])) == expected[::-1]

        other = save_adapter(models["base"], folder / "other", seed=1, **KINDS["some"])
        core.add_lora(adapters[1])
        core.add_lora(LoRARequest("every", 1, str(folder / "other"), load_inplace=True))
        # This request loads nothing, since an adapter has its number.
        replaced = LoRARequest("every", 1, str(folder / "other"))
        assert tokens_of(complete(llm, prompts[:1], 12, adapters=replaced)) == [greedy(other, prompts[0], 12)]
        assert core.pin_lora(1)
        assert core.remove_lora(1)
        assert 1 not in core.list_loras()

        for cause, options in {"not finite": {"r": 2, "spread": math.inf}, "max_lora_rank": {"r": 9}}.items():
            save_adapter(models["base"], folder / "bad", target_modules=["q_proj"], **options)
            with pytest.raises(ValueError, match=cause):
                core.add_lora(LoRARequest("bad", 9, str(folder / "bad")))
        for sizes in ({"hidden_size": 32}, {"intermediate_size": 32}, {"num_key_value_heads": 1}):
            save_adapter(save_tiny(folder / "smaller", **sizes), folder / "bad", **KINDS["some"])
            with pytest.raises(ValueError, match="trained for this model"):
                core.add_lora(LoRARequest("bad", 9, str(folder / "bad")))
        assert tokens_of(complete(llm, prompts[:4], 12, adapters=adapters[:4])) == expected[:4]


def test_prompts_are_scored_with_their_adapters(folder, models):
    names, (prompt,) = [name for name in models if versions.IS_OLDER or name != "ends"], random_prompts(40)
    options, adapters = [{"prompt_logprobs": 0}] * len(names), [request_for(folder, name) for name in names]
    with warm_engine(folder / "base", **OPTIONS) as llm:
        outputs = complete(llm, [prompt] * len(names), 1, options, adapters)
        if "ends" not in names:
            with pytest.raises(ValueError, match="give --enable-lora-embedding-modules"):
                llm.llm_engine.add_lora(request_for(folder, "ends"))
    for name, output in zip(names, outputs, strict=True):
        scores = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
        assert scores == pytest.approx(logprobs(models[name], prompt)[range(39), prompt[1:]].tolist(), abs=1e-3)


def test_adapters_with_a_draft_model_that_has_none(folder, models):
    names, prompts, expected = expected_of(models, random_prompts(9), 12)
    speculation = {"method": "draft_model", "model": str(folder / "base"), "num_speculative_tokens": 2}
    with warm_engine(folder / "base", speculative_config=speculation, disable_log_stats=False, **WITH_ENDS) as llm:
        assert tokens_of(complete(llm, prompts, 12, adapters=[request_for(folder, name) for name in names])) == expected
        assert metric(llm, "spec_decode_num_accepted_tokens") > 0


@pytest.mark.parametrize("kind", ["latent attention", "quantized experts and a draft"])
def test_an_adapter_beside_experts(tmp_path, kind):
    if kind == "latent attention":
        base = save_mixture(tmp_path / "base", "deepseek_v3")
        targets, bypassed = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"], "kv_b_proj"
        options = OPTIONS
    else:
        base = save_quantized(tmp_path / "base", awq(), "qwen2_moe", head_dim=40, shared_expert_intermediate_size=96)
        targets, bypassed = ["q_proj", "k_proj", "o_proj"], "shared_expert_gate"
        save_tiny(tmp_path / "draft")
        draft = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
        options = OPTIONS | {"speculative_config": draft}
    adapted, (prompt,) = save_adapter(base, tmp_path / "good", r=4, target_modules=targets), random_prompts(20)
    save_adapter(base, tmp_path / "bad", r=4, target_modules=[bypassed])
    with warm_engine(tmp_path / "base", [8], **options) as llm:
        with pytest.raises(ValueError, match=f"does not support LoRA on .*{bypassed}"):
            llm.llm_engine.add_lora(LoRARequest("bad", 2, str(tmp_path / "bad")))
        outputs = complete(llm, [prompt] * 2, 8, adapters=[None, LoRARequest("good", 1, str(tmp_path / "good"))])
    plain, changed = tokens_of(outputs)
    assert greedy(base, prompt, 8) == plain != changed == greedy(adapted, prompt, 8)


def test_adapters_of_a_scaled_embedding_in_every_slot(tmp_path):
    base, (prompt,) = save_tiny(tmp_path / "base", "gemma"), random_prompts(20)
    models, adapters = [base], [None]
    for number in (1, 2):
        path = tmp_path / str(number)
        models.append(save_adapter(base, path, seed=number, spread=0.3, r=4, target_modules=["embed_tokens"]))
        adapters.append(LoRARequest(str(number), number, str(path)))
    # These come first, as vLLM 0.32 changes the classes of Transformers that it runs.
    expected = [logprobs(model, prompt)[-1].max(0) for model in models]
    assert len({round(float(each.values), 2) for each in expected}) == 3
    with warm_engine(tmp_path / "base", model_impl="transformers", **WITH_ENDS) as llm:
        outputs = complete(llm, [prompt] * 3, 1, [{"logprobs": 0}] * 3, adapters)
    assert tokens_of(outputs) == [[int(each.indices)] for each in expected]
    scores = [output.outputs[0].cumulative_logprob for output in outputs]
    assert scores == pytest.approx([float(each.values) for each in expected], abs=1e-3)


def test_an_adapter_for_the_chat_model(tmp_path):
    """Its head is tied to its embeddings."""
    base = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    adapted = save_adapter(base, tmp_path, spread=0.15, r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    prompt = AutoTokenizer.from_pretrained(CHAT_MODEL).encode("Once upon a time")
    expected = [greedy(model, prompt, 12) for model in (base, adapted)]
    assert expected[0] != expected[1]
    options = {"max_model_len": 64, "max_num_seqs": 2, **WITH_ENDS}
    with warm_engine(CHAT_MODEL, [8], **options) as llm:
        outputs = complete(llm, [prompt] * 2, 12, adapters=[None, LoRARequest("one", 1, str(tmp_path))])
    assert tokens_of(outputs) == expected


def test_a_server_of_two_processes_loads_adapters_while_it_serves(folder, models):
    names, prompts, expected = expected_of(models, random_prompts(5, 30), 10)
    flags = [
        *("--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8", "--max-num-batched-tokens=16"),
        *(
            "--tensor-parallel-size=2",
            '--compilation-config={"compile_sizes": [16]}',
            "--served-model-name=base",
        ),
        *("--enable-lora", "--max-loras=2", "--max-lora-rank=8"),
        *([] if versions.IS_OLDER else ["--enable-lora-embedding-modules"]),
    ]
    with serve(folder / "base", *flags, variables={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        warm = server.device_stats()
        for name in KINDS:
            body = {"lora_name": name, "lora_path": str(folder / name)}
            httpx.post(f"{server.url}/v1/load_lora_adapter", json=body, timeout=100).raise_for_status()
        with ThreadPoolExecutor(len(names)) as clients:
            answers = clients.map(
                lambda name, prompt: Server(name, server.url).complete(prompt, 10).token_ids, names, prompts
            )
            assert list(answers) == expected
        assert [rank["programs"] for rank in server.device_stats()] == [rank["programs"] for rank in warm]
