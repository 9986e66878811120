"""The demo, on a model small enough for every test run."""

import re

import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from tests import ROOT
from tests.support import run_python

DEMO = ROOT / "examples" / "finetune_gpt2.py"


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_positions=64, n_embd=16, n_layer=1, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return folder


def test_the_demo_matches_the_cpu_and_learns(small_model):
    arguments = ["--model", small_model, "--prompt", "Wind from the", "--steps", 5, "--learning-rate", 0.02]
    output = run_python(DEMO, args=arguments).stdout
    assert "'Wind from the" in output
    assert "Same tokens as the CPU: yes" in output
    assert float(re.search(r"CPU's logits: (\S+)", output)[1]) < 1e-3
    before, after = map(float, re.search(r"(\S+) -> (\S+)", output).groups())
    assert after < before - 0.3
    assert re.search(r"step +5/5 .* 0 compiled", output), "a change of learning rate must compile nothing"
    assert " 0 fallbacks" in output


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read --text"), ("Too short.", "it has 3 tokens")])
def test_a_bad_text_gets_a_plain_message(small_model, tmp_path, content, message):
    text = tmp_path / "text"
    if content:
        text.write_text(content)
    result = run_python(DEMO, args=["--model", small_model, "--text", text], check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
