"""`varlen_attn` on the device, which TorchTitan's import brings, against its definition."""

import pytest
import torch
import torchtitan.models.common.attention  # noqa: F401 (for the patch)
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from systolic import _C
from systolic._offline import tracing
from tests.integrations.torchtitan import dense
from tests.support import counted

# Sequences that are empty, within a block and across blocks, and rows after the last.
STARTS = [0, 5, 5, 150, 290, 290]


def operands(queries=300, keys=300):
    torch.manual_seed(0)
    return [torch.randn(shape) for shape in ((queries, 4, 16), (keys, 2, 16), (keys, 2, 8))]


def on_device(*starts):
    return [torch.tensor(each, dtype=torch.int32, device="tpu") for each in starts]


def attend(query, key, value, query_starts, key_starts, **options):
    options |= {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
    return varlen_attn(query, key, value, query_starts, key_starts, len(query), len(key), **options)


def with_gradients(function, tensors, device):
    leaves = [each.to(device).requires_grad_() for each in tensors]
    output, logsumexp = function(*leaves)
    weights = torch.arange(output.numel()).sin().view(output.shape).to(device)
    return [each.cpu() for each in (output, logsumexp, *torch.autograd.grad(output, leaves, weights))]


@pytest.mark.parametrize(
    ("window", "key_starts", "wrap"),
    [
        ((-1, 0), STARTS, torch.compile),
        ((-1, -1), [0, 140, 150, 150, 200, 260], None),
        ((-1, 0), [0, 140, 150, 170, 390, 400], None),
        ((20, 3), STARTS, None),
    ],
    ids=["compiled", "other keys", "causal with other keys", "window"],
)
def test_values_and_gradients(window, key_starts, wrap):
    tensors, starts = operands(keys=key_starts[-1] + 10), on_device(STARTS, key_starts)
    mask = dense.visible(STARTS, key_starts, (300, len(tensors[1])), window)
    function = wrap(attend, fullgraph=True) if wrap else attend
    actual = with_gradients(lambda *each: function(*each, *starts, window_size=window, scale=0.4), tensors, "tpu")
    expected = with_gradients(lambda *each: dense.attend(*each, mask, 0.4), tensors, "cpu")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_other_lengths_need_no_other_program():
    tensors, others = operands(), [0, 1, 100, 128, 256, 300]

    def run(starts):
        return attend(*(each.to("tpu") for each in tensors), *on_device(starts, starts))[0].cpu()

    run(STARTS)
    with counted() as growth:
        output = run(others)
    assert (growth["programs"], growth["fallbacks"]) == (0, 0)
    mask = dense.visible(others, others, (300, 300), (-1, -1))
    torch.testing.assert_close(output, dense.attend(*tensors, mask)[0], rtol=1e-4, atol=1e-4)


def test_only_the_used_keys_count():
    tensors, (queries, keys, used) = operands(4, 40), on_device([0, 1, 4], [0, 20, 40], [7, 10])
    output, _ = attend(*(each.to("tpu") for each in tensors), queries, keys, seqused_k=used, window_size=(-1, 0))
    kept = [*range(7), *range(20, 30)]
    mask = dense.visible([0, 1, 4], [0, 7, 17], (4, 17), (-1, 0))
    torch.testing.assert_close(output.cpu(), dense.attend(tensors[0], tensors[1][kept], tensors[2][kept], mask)[0])


def test_a_tpu_gets_kernels_for_both_passes():
    def step(query, key, value, starts):
        output, logsumexp, state = torch.ops.torch_attn._varlen_attn(query, key, value, starts, starts, 300, 300, True)
        saved = query, key, value, output, logsumexp, starts, starts, 300, 300, True, state
        return torch.ops.torch_attn._varlen_attn_backward(output, *saved)

    arguments = *(each.to("tpu", torch.bfloat16) for each in operands()), *on_device(STARTS)
    text = tracing.trace(step, arguments, {}, "v6e-1").recorded.stablehlo(_C.PRINT_FOR_TPU, "v6e-1")
    assert text.count("tpu_custom_call") >= 2
    assert "stablehlo.while" not in text


def test_bad_arguments_are_refused():
    query, key, value = (each.to("tpu") for each in operands())
    starts, fewer, used, table = on_device(STARTS, STARTS[1:], [1] * 5, [[0]] * 5)
    with pytest.raises(ValueError, match="cu_seq_q and cu_seq_k"):
        attend(query, key, value, starts, fewer)
    with pytest.raises(ValueError, match="a value for each key"):
        attend(query, key, value[1:], starts, starts)
    with pytest.raises(NotImplementedError, match="paged_attention"):
        attend(query, key[None], value[None], starts, None, seqused_k=used, block_table=table)
