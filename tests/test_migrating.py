"""The promises of docs/migrating.md that concern a whole script. tests/torchtpu has those about TorchTPU."""

import pytest
import torch

from tests.support import assert_same, counted, run_python

CUDA_SCRIPT = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cuda")
losses = []
for batch in torch.utils.data.DataLoader(torch.randn(12, 8), batch_size=4):
    with torch.cuda.stream(torch.cuda.current_stream()), torch.autocast("cuda", torch.bfloat16):
        loss = model(batch.to("cuda", non_blocking=True)).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    losses.append(loss.detach())
"""


def losses_of(script):
    names = {}
    exec(script, names)
    return torch.stack(names["losses"])


def test_a_cuda_script_needs_only_the_devices_name_changed(mode):
    losses = losses_of(CUDA_SCRIPT.replace("cuda", "tpu"))
    assert losses.is_tpu
    assert_same(losses, losses_of(CUDA_SCRIPT.replace("cuda", "cpu")), rtol=2e-2, atol=0)


def test_a_loop_from_pytorch_xla_needs_no_mark_step_and_no_padding(fresh_history):
    model = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 1)).to("tpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(lengths):
        for tokens in torch.utils.data.DataLoader([torch.randint(16, (length,)) for length in lengths]):
            model(tokens.to("tpu")).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        train(range(10, 16))
        with counted() as growth:
            train(range(20, 28))
    assert (growth["programs"], growth["launches"]) == (0, 8)


@pytest.mark.slow
def test_what_torch_save_writes_can_be_loaded_without_the_device(tmp_path):
    torch.save({"x": torch.arange(6.0, device="tpu").view(2, 3).t()}, tmp_path / "saved.pt")
    script = """
        import sys, torch

        assert not hasattr(torch, "tpu")
        assert torch.load(sys.argv[1], map_location="cpu")["x"].tolist() == [[0, 3], [1, 4], [2, 5]]
        """
    run_python(script, {"TORCH_TPU_PLATFORM": "off"}, args=[tmp_path / "saved.pt"])


def test_torchtpus_counts_of_the_cache_add_up():
    def counts():
        return torch.tensor(
            [torch.tpu._get_cache_requests(), torch.tpu._get_cache_hits(), torch.tpu._get_cache_misses()]
        )

    x = torch.ones(3).to("tpu")
    x.sin().cpu()
    before = counts()
    x.sin().cpu()
    assert (counts() - before).tolist() == [1, 1, 0]
