"""Trainer, Accelerate and PEFT. Each runs in a process of its own, since Accelerate's choice of device is final."""

import json

import pytest

from tests.support import run_python

PRELUDE = """
    import json, sys, torch, transformers
    from transformers import AutoModelForCausalLM, AutoTokenizer
    device, folder, precision = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    rows = torch.tensor(tokenizer(open("examples/lighthouse.txt").read()).input_ids)[: 8 * 16].view(8, 16)
    data = [{"input_ids": row, "labels": row} for row in rows]
    def load(**settings):
        transformers.set_seed(0)
        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings)
    NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
"""

TRAINER = """
    def train(model, resume=None):
        arguments = transformers.TrainingArguments(
            folder, use_cpu=device == "cpu", bf16=precision == "bf16", max_steps=4, per_device_train_batch_size=2,
            logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2, report_to=[], disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2])
        trainer.train(resume)
        assert model.device.type == device
        return [entry.get("loss", entry.get("eval_loss")) for entry in trainer.state.log_history[:-1]]
    losses = train(load(**NO_DROPOUT))
    if device == "tpu":
        whole = train(load())
        resumed = train(load(), f"{folder}/checkpoint-2")
        torch.testing.assert_close(resumed, whole, rtol=1e-4, atol=0)
"""

ACCELERATE_WITH_LORA = """
    import accelerate, peft
    accelerator = accelerate.Accelerator(cpu=device == "cpu", mixed_precision=precision, gradient_accumulation_steps=2)
    assert accelerator.device.type == device, accelerator.device
    model = peft.get_peft_model(load(**NO_DROPOUT), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data[:4] * 2, 2))
    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0]
    accelerator.save_state(f"{folder}/state")
    drawn = torch.rand(3, device=device)
    accelerator.load_state(f"{folder}/state")
    assert torch.equal(torch.rand(3, device=device), drawn)
    accelerator.unwrap_model(model).save_pretrained(folder)
    merged = peft.PeftModel.from_pretrained(load().to(device), folder).merge_and_unload()
    losses.append(merged(**batch).loss.item())
"""


def losses_of(code, device, folder, precision):
    report = '    print(json.dumps(losses))\n    assert not torch.tpu.stats()["fallbacks"]'
    return json.loads(run_python(PRELUDE + code + report, args=[device, folder, precision]).stdout.splitlines()[-1])


@pytest.mark.parametrize("code", [TRAINER, ACCELERATE_WITH_LORA], ids=["trainer", "accelerate-lora"])
def test_losses_follow_the_cpus(code, tmp_path):
    expected = losses_of(code, "cpu", tmp_path / "cpu", "no")
    assert len(expected) >= 5
    for precision, tolerance in (("no", 1e-3), ("bf16", 3e-2)):
        actual = losses_of(code, "tpu", tmp_path / precision, precision)
        assert actual == pytest.approx(expected, rel=tolerance)
