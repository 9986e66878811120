"""Small Qwen2-VL and Qwen2.5-VL models with random weights, against Transformers."""

import base64
import io
import json

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import Image
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest

from benchmarks.vllm_server import serve
from tests.integrations.vllm.engines import checked_for_h100, metric, tokens_of, warm_engine
from tests.integrations.vllm.models import save_tiny as save_text_model
from tests.integrations.vllm.test_lora import save_adapter
from tests.integrations.vllm.words import word_tokenizer

MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    f"{{{{ '{IMAGE}' if part.type == 'image' else part.text }}}} "
    "{% endfor %}{% endfor %}"
)
TOWERS = {
    "qwen2_vl": {"embed_dim": 32, "hidden_size": 64},
    # Its windows are three tokens a side.
    "qwen2_5_vl": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "out_hidden_size": 64,
        "window_size": 84,
        "fullatt_block_indexes": [1],
    },
}
MOST_TOKENS = 100


def save_tiny(folder, kind):
    """Returns the model and its processor."""
    tokenizer = word_tokenizer(196)
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    words = tokenizer.get_vocab()
    text = {
        "vocab_size": len(words),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]},
    }
    vision = {"depth": 2, "num_heads": 2, "initializer_range": 0.2, **TOWERS[kind]}
    marks = {name: words[mark] for name, mark in MARKS.items()}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **marks)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    # Otherwise the first layer's outputs would be so large that attention added nothing to them.
    model.model.visual.patch_embed.proj.weight.data /= 8
    processor = {"qwen2_vl": transformers.Qwen2VLProcessor, "qwen2_5_vl": transformers.Qwen2_5_VLProcessor}[kind](
        transformers.Qwen2VLImageProcessor(size={"shortest_edge": 28**2, "longest_edge": MOST_TOKENS * 28**2}),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(height, width):
    return Image.fromarray(np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8))


def expected_of(model, processor, text, images, count):
    """Greedy tokens and their logprobs."""
    inputs = processor(text=[text], images=images or None, return_tensors="pt")
    result = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return result.sequences[0, -count:].tolist(), torch.cat(result.logits).log_softmax(1).amax(1).tolist()


def ask(llm, cases, count, adapter=None):
    prompts = [{"prompt": text, "multi_modal_data": {"image": images} if images else {}} for text, images in cases]
    params = SamplingParams(temperature=0, max_tokens=count, logprobs=0)
    return llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)


def assert_answered(outputs, model, processor, cases, count):
    for output, case in zip(outputs, cases, strict=True):
        (answer,), (tokens, scores) = output.outputs, expected_of(model, processor, *case, count)
        assert list(answer.token_ids) == tokens
        actual = [row[token].logprob for row, token in zip(answer.logprobs, tokens, strict=True)]
        assert actual == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("kind", TOWERS)
def test_images_of_any_size(tmp_path, kind):
    model, processor = save_tiny(tmp_path, kind)
    sizes = [(28, 28), (5, 9), (280, 280), (28, 2800), (1000, 30), (113, 201), (900, 1300)]
    cases = [(f"w1 w2 {IMAGE} w3", [picture(*size)]) for size in sizes]
    cases += [("w5 w6 w7", []), (f"{IMAGE} w4 {IMAGE}{IMAGE}", [picture(84, 140), picture(113, 201), picture(84, 140)])]
    with checked_for_h100(), warm_engine(tmp_path, skip_tokenizer_init=False) as llm:
        outputs, again = ask(llm, cases, 8), ask(llm, cases, 8)
        (kept,) = llm.collective_rpc(lambda worker: sum(map(len, worker.features.images.embeddings.values())))
    assert_answered(outputs, model, processor, cases, 8)
    assert tokens_of(again) == tokens_of(outputs)
    assert again[2].num_cached_tokens == 96
    assert 0 < kept <= MOST_TOKENS


def test_an_image_that_was_in_the_prefix_cache_is_encoded_after_a_preemption(tmp_path):
    model, processor = save_tiny(tmp_path, "qwen2_5_vl")
    case = f"{IMAGE} " + "w9 " * 20, [picture(112, 112)]
    with warm_engine(tmp_path, skip_tokenizer_init=False, disable_log_stats=False) as llm:
        core = llm.llm_engine
        ask(llm, [case], 1)
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
        core.add_request("again", {"prompt": case[0], "multi_modal_data": {"image": case[1]}}, params)
        core.step(), core.step(), core.step()
        assert core.reset_prefix_cache(reset_running_requests=True)
        core.reset_encoder_cache()
        outputs = []
        while core.has_unfinished_requests():
            outputs += [each for each in core.step() if each.finished]
        assert metric(llm, "prefix_cache_hits") == 32
    assert_answered(outputs, model, processor, [case], 8)


def test_an_adapter_changes_the_language_model_alone(tmp_path):
    (model, processor), cases = save_tiny(tmp_path / "base", "qwen2_vl"), [(f"w1 {IMAGE} w3", [picture(60, 90)])]
    adapted = save_adapter(model, tmp_path / "text", r=4, target_modules=["q_proj", "o_proj", "down_proj"])
    save_adapter(model, tmp_path / "tower", r=4, target_modules=["qkv"])
    with warm_engine(tmp_path / "base", skip_tokenizer_init=False, enable_lora=True) as llm:
        with pytest.raises(ValueError, match="does not support LoRA on visual"):
            llm.llm_engine.add_lora(LoRARequest("tower", 2, str(tmp_path / "tower")))
        plain, changed = ask(llm, cases, 8), ask(llm, cases, 8, LoRARequest("text", 1, str(tmp_path / "text")))
    assert_answered(plain, model, processor, cases, 8)
    assert_answered(changed, adapted, processor, cases, 8)
    assert tokens_of(plain) != tokens_of(changed)


def test_a_server_of_two_processes_and_a_draft_model_takes_an_image_in_a_chat(tmp_path):
    (model, processor), image, file = save_tiny(tmp_path, "qwen2_5_vl"), picture(150, 100), io.BytesIO()
    image.save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    flags = (
        "--dtype=float32",
        "--max-num-seqs=8",
        "--tensor-parallel-size=2",
        '--compilation-config={"compile_sizes": [16]}',
    )

    def chat(kind, url, **options):
        content = [{"type": kind, kind: {"url": url}}, {"type": "text", "text": "w7 w8"}]
        return server.client.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": content}],
            extra_body={"temperature": 0, "max_tokens": 8, "return_token_ids": True, **options},
        )

    save_text_model(tmp_path / "draft", vocab_size=len(processor.tokenizer))
    draft = json.dumps({"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2})
    with serve(tmp_path, *flags, "--max-num-batched-tokens=32", f"--speculative-config={draft}") as server:
        warm = server.device_stats()
        with pytest.raises(openai.BadRequestError, match="video"):
            chat("video_url", f"data:video/jpeg;base64,{data}")
        (choice,) = chat("image_url", f"data:image/png;base64,{data}").choices
        assert [rank["programs"] for rank in server.device_stats()] == [rank["programs"] for rank in warm]
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
    assert choice.token_ids == expected_of(model, processor, f"{IMAGE} w7 w8", [image], 8)[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"limit_mm_per_prompt": {"video": 1}}, "videos"), ({"enable_mm_embeds": True}, "embeddings in place of images")],
)
def test_other_inputs_are_refused(tmp_path, options, cause):
    save_tiny(tmp_path, "qwen2_vl")
    with pytest.raises(ValueError, match=f"does not support {cause}"):
        EngineArgs(str(tmp_path), **options).create_engine_config()
