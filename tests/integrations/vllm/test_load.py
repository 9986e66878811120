"""The load test, briefly. `python -m tests.integrations.load vllm` is the whole of it."""

from tests.integrations import load
from tests.integrations.vllm.models import TINY_VOCABULARY, save_tiny
from tests.integrations.vllm.words import word_tokenizer


def test_64_clients(tmp_path):
    # Its tokens 1 and 2 would end an answer, so they are special.
    word_tokenizer(TINY_VOCABULARY, bos_token="w1", eos_token="w2").save_pretrained(tmp_path)
    save_tiny(tmp_path)
    flags = ['--compilation-config={"compile_sizes": [8, 64]}']
    counts, faults = load.run("vllm", str(tmp_path), 20, flags=flags)
    assert not faults
    assert min(counts[kind] for kind in ("whole", "streamed", "cancelled", "too long")) >= 5
