"""The harness finds faults, and blames the right case. The device here is the CPU, running a faulty function."""

import collections
import contextlib

import pytest
import torch

from tests.opinfo import known
from tests.opinfo.cases import make_cases
from tests.opinfo.device import Placement, choose_padded_sizes, padded_dims
from tests.opinfo.entry import Entry, OnCpu, call
from tests.opinfo.runner import check
from tests.opinfo.selection import cases_reaching_rows

FLOAT = [torch.float32]


class PretendDevice:
    name = "cpu"
    reads_values = is_eager = True

    def __init__(self):
        self.is_active = False
        self.pending_error = None

    @contextlib.contextmanager
    def active(self):
        self.is_active = True
        yield
        self.is_active = False

    def prepared(self, function):
        return function

    def synchronize(self):
        error, self.pending_error = self.pending_error, None
        if error:
            raise error


@pytest.fixture
def device():
    return PretendDevice()


def vectors(dtype, requires_grad):
    return [call(torch.linspace(1, 2, size, dtype=dtype, requires_grad=requires_grad)) for size in (2, 3, 4)]


def verdicts(device, right, wrong, variant="plain", **fields):
    def function(*args, **kwargs):
        return (wrong if device.is_active else right)(*args, **kwargs)

    entry = Entry("op", function, vectors, FLOAT, FLOAT, **fields)
    return list(check(make_cases(entry, None if variant == "errors" else FLOAT[0], variants=[variant]), device))


def failures(*args, **kwargs):
    return {each.case.index: each.failure for each in verdicts(*args, **kwargs) if each.failure}


class SpreadsGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: -x)
    backward = staticmethod(lambda _, grad: (-grad).repeat_interleave(2)[::2])


def raising(error):
    def function(*args):
        raise error

    return function


@pytest.mark.parametrize(
    ("variant", "wrong", "reason"),
    [
        ("plain", lambda x: -x * 1.0001, "result 0: 2/2 differ"),
        ("plain", lambda x: x * torch.nan, "nan, expected -1"),
        ("plain", lambda x: -x.double(), "result 0: f64[2], expected f32[2]"),
        ("plain", lambda x: -x[None], "result 0: f32[1, 2], expected f32[2]"),
        ("plain", lambda x: (-x, x), "got result 0, result 1"),
        ("plain", len, "result 0: int, expected f32[2]"),
        ("plain", torch.neg_, "argument storage 0: 2/2 differ"),
        ("plain", raising(ValueError("no")), "ValueError: no"),
        ("strided", lambda x: -x.as_strided(x.shape, [1]), "result 0: 1/2 differ"),
        ("grad", lambda x: x - 2 * x.detach(), "gradient 0: 2/2 differ"),
        ("grad", lambda x: -x.detach(), "expected result 0, gradient 0"),
        ("out", lambda x, out: -x, "argument storage 1: 2/2 differ"),
        ("plain", lambda x: (-x).repeat_interleave(2)[::2], "result 0: strides (2,), expected (1,)"),
        ("grad", SpreadsGradient.apply, "gradient 0: strides (2,), expected (1,)"),
        ("out", lambda x, out: (out.data.copy_(-x), out)[1], "versions rose by [0, 0], expected [0, 1]"),
        ("out-cast", lambda x, out: out.copy_(-x), "did not raise"),
    ],
)
def test_a_fault_is_found(device, variant, wrong, reason):
    assert failures(device, torch.neg, torch.neg, variant, takes_out=True) == {}
    assert reason in failures(device, torch.neg, wrong, variant, takes_out=True)[0]


def test_an_in_place_variant_must_write(device):
    def in_place(x):
        return -x if device.is_active else x.neg_()

    assert "argument storage 0" in failures(device, torch.neg, torch.neg, "in-place", in_place=in_place)[0]


def test_a_random_result_is_judged_by_its_metadata(device):
    assert failures(device, torch.rand_like, torch.ones_like) == {}
    assert len(failures(device, torch.rand_like, torch.sum)) == 3


def test_a_result_may_be_more_accurate_than_the_cpus(device):
    def absorbing(x):
        return x + 1e6 - 1e6

    assert failures(device, absorbing, torch.clone) == {}
    assert list(failures(device, torch.clone, absorbing)) == [2]


def test_where_both_round_too_much_the_one_nearer_to_float64_passes(device):
    def absorbing(size):
        return lambda x: x + size - size

    assert failures(device, absorbing(1e6), absorbing(1e4)) == {}
    assert list(failures(device, absorbing(1e4), absorbing(1e6))) == [2]


def test_an_error_must_have_the_cpus_type(device):
    def outcome(wrong):
        errors = {"make_errors": lambda: [call(torch.ones(1))]}
        return failures(device, raising(RuntimeError("bad")), wrong, "errors", **errors).get(0)

    assert outcome(raising(RuntimeError("other words"))) is None
    assert outcome(raising(NotImplementedError("x"))) == "expected RuntimeError, got NotImplementedError: x"
    assert outcome(torch.neg) == "did not raise RuntimeError: bad"


@pytest.mark.parametrize(
    ("message", "missing_op"),
    [("there is no aten::neg.out here.", "aten::neg.out"), ("aten::neg: not implemented for 'Float'", None)],
)
def test_a_missing_op_is_told_from_a_refused_dtype(device, message, missing_op):
    verdict = verdicts(device, torch.neg, raising(NotImplementedError(message)))[0]
    assert verdict.failure
    assert verdict.missing_op == missing_op


def test_a_deferred_error_is_blamed_on_its_own_sample(device):
    def fails_later(x):
        if len(x) == 3:
            device.pending_error = RuntimeError("refused")
        return -x

    assert failures(device, torch.neg, fails_later) == {1: "RuntimeError: refused"}


def test_a_fault_that_needs_a_batch_is_not_lost(device):
    calls = []

    def wrong_once(x):
        calls.append(x)
        return x if len(calls) == 2 else -x

    assert failures(device, torch.neg, wrong_once)[1].startswith("only in a batch")


def test_the_table_loosens_a_tolerance_at_most_tenfold(device, monkeypatch):
    def slightly_off(x):
        return -x - 5e-5

    assert failures(device, torch.neg, slightly_off)
    monkeypatch.setattr(known, "TABLE", [known.Looser("op", "a test", factor=10)])
    assert failures(device, torch.neg, slightly_off) == {}
    with pytest.raises(ValueError, match="at most 10"):
        known.Looser("op", "a test", factor=11)


def test_placement_keeps_layout_and_aliasing_and_translates_devices():
    base = torch.ones(4, 6, dtype=torch.complex64)
    views = [base, base[1:, ::2], base.t(), base[2].expand(3, 6), base.conj()]
    moved = Placement(call(views, OnCpu(torch.ones(1)), device="cpu"), "meta").sample

    def layout(tensor):
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj()

    assert list(map(layout, moved.args[0])) == list(map(layout, views))
    assert len({tensor.untyped_storage()._cdata for tensor in moved.args[0]}) == 1
    assert [moved.args[0][0].device.type, moved.args[1].device.type, moved.kwargs["device"]] == ["meta", "cpu", "meta"]


@pytest.mark.parametrize("seed", range(4))
def test_a_size_is_padded_in_every_tensor_or_in_none(seed):
    left, right = (2, 3, 4), (2, 4, 5)
    sizes = choose_padded_sizes([left, right], seed)
    for shape in (left, right):
        assert padded_dims(shape, sizes) == [dim for dim, size in enumerate(shape) if size in sizes] != []
    assert padded_dims((5, 5, 5), choose_padded_sizes([(5, 5, 5)], seed)) == [1, 2]


def test_each_row_gets_its_most_direct_case(device):
    calls = collections.Counter(dict.fromkeys(["common", "rare", "unused"], 0))

    def entry(name, rows_for):
        def function(x):
            calls.update(rows_for(x))
            return x

        return Entry(name, function, lambda dtype, _: [call(torch.ones(size)) for size in range(40)], FLOAT)

    composite = entry("composite", lambda x: ["common", "rare"] if len(x) == 17 else [])
    direct = entry("direct", lambda x: ["common"])
    reaching = cases_reaching_rows([composite, direct], device, lambda: dict(calls))
    assert {row: case.entry for row, case in reaching.items()} == {"common": direct, "rare": composite}
