"""A storage keeps PyTorch's contract about bytes, though it holds a typed, shaped and perhaps padded value."""

import copy
import io
import itertools
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from systolic import testing
from tests.support import run_python

pytestmark = pytest.mark.usefixtures("mode")


def storage_bytes(tensor):
    return tensor.untyped_storage().cpu().tolist()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float64, torch.complex64])
def test_the_bytes_are_the_cpus(dtype):
    x = (torch.randn(2, 3, 4) * 3).to(dtype).permute(2, 0, 1)
    assert x.to("tpu").stride() == x.stride()
    assert storage_bytes(x.to("tpu")) == storage_bytes(x)
    assert storage_bytes(testing.upload_padded(x, [1])) == storage_bytes(x.contiguous())


def test_a_storage_is_copied_and_sliced_as_bytes():
    x = torch.arange(6, dtype=torch.int32)
    target = torch.zeros(3, 2).to("tpu")
    target.untyped_storage().copy_((x.to("tpu") * 1).untyped_storage())
    assert torch.equal(target.view(torch.int32).cpu(), x.view(3, 2))
    assert target.untyped_storage()[4:12].cpu().tolist() == x.untyped_storage()[4:12].tolist()


def test_a_storage_is_resized_to_zero_and_back():
    x = torch.arange(1024.0).to("tpu")
    view, storage, before = x[2:6], x.untyped_storage(), torch.accelerator.memory_allocated()
    storage.resize_(0)
    assert torch.accelerator.memory_allocated() == before - 4096
    with pytest.raises(RuntimeError, match="resize the storage"):
        view + 1
    storage.resize_(4096)
    x.copy_(torch.arange(1024.0) * 2)
    assert view.tolist() == [4, 6, 8, 10]


def test_a_storage_with_a_null_address_takes_no_memory_and_has_views():
    """Recomputation puts such a tensor in place of each result that it skips."""
    x = torch.empty(0, device="tpu")
    before = torch.accelerator.memory_allocated()
    x.set_(torch._C._construct_storage_from_data_pointer(0, x.device, 4096), 0, (32, 32), (32, 1))
    assert (x.T[:4].stride(), torch.accelerator.memory_allocated()) == ((1, 32), before)
    for use in (torch.neg, torch.Tensor.cpu, torch.Tensor.zero_):
        with pytest.raises(RuntimeError, match="never allocated"):
            use(x)


def test_resizing_keeps_the_leading_elements():
    x = torch.arange(6.0).view(2, 3).to("tpu")
    x.resize_(3, 4)
    assert x.flatten()[:6].tolist() == list(range(6))
    x.untyped_storage().resize_(10)
    assert x.as_strided((2,), (1,)).tolist() == [0, 1]


def test_addresses_are_stable_and_disjoint():
    tensors = [torch.ones(n, device="tpu") * 2 for n in (1, 1000, 3, 512)]
    addresses = [t.data_ptr() for t in tensors]
    for tensor in tensors:
        tensor.add_(1).cpu()
    assert [t.data_ptr() for t in tensors] == addresses
    assert tensors[1][10:].data_ptr() == addresses[1] + 40
    spans = sorted((t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors)
    assert all(0 < start < end <= after for (start, end), (after, _) in itertools.pairwise(spans))


def through_torch_save(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("round_trip", [copy.deepcopy, through_torch_save])
def test_copies_keep_values_devices_and_aliasing(round_trip):
    base = torch.arange(12.0).view(3, 4).to("tpu") + 1
    whole, column = round_trip([base, base[:, 1]])
    whole.mul_(2)
    assert whole.device == base.device
    assert (column.tolist(), base[:, 1].tolist()) == ([4, 12, 20], [2, 6, 10])


def test_pickle_safetensors_and_map_location():
    x = torch.randn(3, 4)
    assert torch.equal(pickle.loads(pickle.dumps(x.to("tpu"))).cpu(), x)
    assert torch.equal(safetensors.torch.load(safetensors.torch.save({"x": x.to("tpu")}))["x"], x)
    assert torch.equal(through_torch_save(x.to("tpu"), map_location="cpu"), x)
    assert torch.equal(through_torch_save(x, map_location="tpu").mul(2).cpu(), x * 2)


def test_loaded_bytes_take_their_type_once():
    x = torch.randn(3, 4)
    loaded = through_torch_save(x, map_location="tpu")
    assert torch.equal(loaded.neg().cpu(), -x)
    torch.tpu.synchronize()
    assert testing.buffer_extents(loaded) == (3, 4)
    assert storage_bytes(loaded) == storage_bytes(x)


def test_a_checkpoint_opens_without_systolic(tmp_path):
    torch.save({"x": torch.arange(3).to("tpu")}, tmp_path / "x.pt")
    code = "import sys, torch; print(torch.load(sys.argv[1], map_location='cpu')['x'].tolist())"
    assert run_python(code, {"TORCH_TPU_PLATFORM": "off"}, args=[tmp_path / "x.pt"]).stdout == "[0, 1, 2]\n"


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False))
    shared = model[1].weight = model[0].weight
    for device in ("tpu", "cpu"):
        model.to(device)
        assert model[0].weight is shared
        assert model[1].weight is shared
        assert shared.device.type == device


@pytest.mark.parametrize("first", ["torch", "safetensors", "safetensors.torch"])
def test_safetensors_loads_onto_the_device(first, tmp_path):
    safetensors.torch.save_file({"x": torch.arange(6.0).view(2, 3)}, tmp_path / "file", {"note": "kept"})
    code = f"""
        import {first}, sys, torch, safetensors.torch
        from safetensors import safe_open
        loaded = [safetensors.torch.load_file(sys.argv[1], device="tpu")["x"][1]]
        with safe_open(sys.argv[1], "pt", device="tpu:0") as file:
            assert (file.keys(), file.metadata()) == (["x"], {{"note": "kept"}})
            assert file.get_slice("x").get_shape() == [2, 3]
            loaded += [file.get_tensor("x")[1], file.get_slice("x")[1]]
        assert [(each.device.type, each.tolist()) for each in loaded] == [("tpu", [3, 4, 5])] * 3
        with safe_open(sys.argv[1], framework="pt") as file:
            assert isinstance(file, safe_open) and file.get_tensor("x").is_cpu
    """
    run_python(code, args=[tmp_path / "file"])


@pytest.mark.parametrize("round_trip", [lambda x: pickle.loads(pickle.dumps(x)), through_torch_save, copy.deepcopy])
def test_an_empty_tensor_is_saved(round_trip):
    loaded = round_trip(torch.zeros(0, 3, device="tpu"))
    assert (loaded.device.type, (loaded + 1).cpu().shape) == ("tpu", (0, 3))


def test_a_lazy_clone_shares_its_value_until_a_write(mode):
    base = torch.arange(6.0).to("tpu").view(2, 3)
    torch.tpu.synchronize()
    before = torch.tpu.memory_allocated()
    clone = base.t()[1:]._lazy_clone()
    assert (clone.stride(), clone.storage_offset(), torch.tpu.memory_allocated()) == ((1, 3), 1, before)
    clone.neg_()
    base[0].zero_()
    assert (clone.tolist(), base.tolist()) == ([[-1, -4], [-2, -5]], [[0, 0, 0], [3, 4, 5]])
    assert (base * 1j).conj()._lazy_clone()[1, 0].item() == -3j
    base.requires_grad_()._lazy_clone().sum().backward()
    assert base.grad.tolist() == [[1] * 3] * 2
