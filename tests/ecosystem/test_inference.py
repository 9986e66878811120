"""Real weights through Transformers' entry points, in float32 and bfloat16, against the CPU in float32."""

import functools

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from tests import media
from tests.ecosystem import NO_TORCHVISION
from tests.support import assert_same, run_python

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "One, two, three, four, five, six, seven,"]


def assert_near(actual, expected, dtype):
    """bfloat16 may be off by a twentieth of the values' spread, on average."""
    if dtype == torch.float32:
        assert_same(actual, expected, rtol=1e-3, atol=1e-3)
    else:
        assert (actual.cpu().float() - expected).abs().mean() < 0.05 * expected.std()


@functools.cache
def on_cpu(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@DTYPES
@pytest.mark.parametrize("name", ["openai-community/gpt2", CHAT])
def test_generate(name, dtype):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, device_map="tpu", dtype=dtype)
    assert {(parameter.device.type, parameter.dtype) for parameter in model.parameters()} == {("tpu", dtype)}

    def generate(model, **options):
        batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(model.device)
        options |= {"pad_token_id": tokenizer.pad_token_id, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(**batch, max_new_tokens=4, **options)

    for options in ({}, {"num_beams": 3, "no_repeat_ngram_size": 3}):
        tokens = generate(model, do_sample=False, **options).sequences
        assert " eight," in tokenizer.decode(tokens[1])
        if dtype == torch.float32:
            assert_same(tokens, generate(on_cpu(name), do_sample=False, **options).sequences)

    samples = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        samples.append(generate(model, do_sample=True, top_k=20, top_p=0.99, temperature=1.5, repetition_penalty=1.01))
    first, again, other = (each.sequences.cpu() for each in samples)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    # The ranks are by the logits that were sampled, since bfloat16 makes ties of dozens that float32 tells apart.
    logits = torch.stack(samples[0].logits)[:, 1].cpu()
    assert (logits > logits.gather(1, first[1, -4:, None])).sum(1).max() < 25, "a token is not among the top 20"
    with torch.no_grad():
        assert_near(logits.log_softmax(1), on_cpu(name)(first[1:]).logits[0, -5:-1].log_softmax(1), dtype)


@DTYPES
def test_t5_translates(dtype):
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", device_map="tpu", dtype=dtype)
    texts = [f"translate English to German: {text}" for text in ("The house is wonderful.", "Thank you.")]
    tokens = model.generate(
        **tokenizer(texts, padding=True, return_tensors="pt").to("tpu"), num_beams=2, max_new_tokens=8
    )
    assert tokenizer.batch_decode(tokens, skip_special_tokens=True)[0] == "Das Haus ist wunderbar."


@DTYPES
@pytest.mark.parametrize(
    ("task", "name", "given", "options"),
    [
        ("fill-mask", "google-bert/bert-base-uncased", "The capital of France is [MASK].", {}),
        ("image-classification", "google/vit-base-patch16-224", media.picture(), {}),
        ("image-classification", "microsoft/resnet-50", media.picture(), {}),
        ("object-detection", "facebook/detr-resnet-50", media.picture(), {"threshold": 0}),
    ],
    ids=["bert", "vit", "resnet", "detr"],
)
def test_pipelines_that_score(task, name, given, options, dtype):
    if task == "object-detection":
        pytest.importorskip("timm", reason=NO_TORCHVISION)

    def best(device, dtype):
        run = pipeline(task, name, device=device, dtype=dtype)
        if task == "object-detection":
            run.image_processor.size = {"shortest_edge": 240, "longest_edge": 320}
        top = max(run(given, **options), key=lambda guess: guess["score"])
        assert run.model.device.type == device
        return top.get("label") or top["token_str"], top["score"]

    label, score = best("cpu", torch.float32)
    assert best("tpu", dtype) == (label, pytest.approx(score, abs=1e-3 if dtype == torch.float32 else 0.1))


@DTYPES
def test_whisper(dtype):
    runs = [
        pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=device, dtype=own)
        for device, own in (("tpu", dtype), ("cpu", torch.float32))
    ]
    texts = [run(media.sound().numpy(), generate_kwargs={"max_new_tokens": 5, "num_beams": 1})["text"] for run in runs]
    assert texts[0] == texts[1] or dtype != torch.float32
    features = (
        runs[1].feature_extractor(media.sound().numpy(), sampling_rate=media.RATE, return_tensors="pt").input_features
    )
    with torch.no_grad():
        ours, theirs = (run.model.get_encoder()(features.to(run.device, run.dtype))[0] for run in runs)
    assert_near(ours, theirs, dtype)


@DTYPES
def test_sentence_transformers(dtype):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = SentenceTransformer(name, device="tpu", model_kwargs={"dtype": dtype})
    embeddings = model.encode(PROMPTS, convert_to_tensor=True)
    assert embeddings.device.type == "tpu"
    assert_near(embeddings, SentenceTransformer(name, device="cpu").encode(PROMPTS, convert_to_tensor=True), dtype)
    assert model.similarity(embeddings, embeddings).argmax(1).tolist() == [0, 1]


def test_transformers_test_utilities():
    code = """
        import torch
        from transformers import testing_utils as utils
        from transformers.utils import is_torch_bf16_gpu_available
        device = utils.torch_device
        assert (device, utils.backend_device_count(device), is_torch_bf16_gpu_available()) == ("tpu", 1, True)
        draws = []
        for _ in range(2):
            utils.backend_manual_seed(device, 3)
            draws.append(torch.rand(2, device=device).tolist())
        assert draws[0] == draws[1]
        utils.backend_synchronize(device)
        utils.backend_empty_cache(device)
        utils.cleanup(device, gc_collect=True)
        assert utils.backend_torch_accelerator_module(device) is torch.tpu
        assert utils.get_device_properties()[0] == "tpu"
    """
    for named in (None, "tpu"):
        run_python(code, {"TRANSFORMERS_TEST_DEVICE": named})
