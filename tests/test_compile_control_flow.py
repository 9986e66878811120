"""torch.cond, while_loop, scan and map become control flow within one program."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan

from systolic import testing
from tests.support import assert_one_native_call, assert_same, compiled, counted, moved, programs_in

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def run_compiled(function, *arguments, instruction):
    """Checks that the function is one program with that instruction, and returns its result."""
    on_device, arguments = compiled(function), moved(arguments)
    with torch.tpu.explain() as explanation:
        on_device(*arguments)
    (text,) = programs_in(explanation)
    assert instruction in text
    return assert_one_native_call(on_device, *arguments), arguments


def gradients(outputs, inputs):
    return torch.autograd.grad(sum(output.sin().sum() for output in outputs), inputs)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_and_its_gradient(sign):
    def function(x, weight):
        return torch.cond(x.sum() > 0, lambda x: ((x @ weight).tanh(), x * 2), lambda x: (x.cos(), x.clone()), (x,))

    inputs = (sign * torch.rand(3, 4)).requires_grad_(), torch.randn(4, 4, requires_grad=True)
    results, on_device = run_compiled(function, *inputs, instruction="stablehlo.if")
    expected = (
        ((inputs[0] @ inputs[1]).tanh(), inputs[0] * 2)
        if sign > 0
        else (inputs[0].cos(), inputs[0] + 0 * inputs[1].sum())
    )
    assert_same((results, gradients(results, on_device)), (expected, gradients(expected, inputs)))


def collatz_steps(start):
    def step(n, count):
        return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), count + 1

    return torch.while_loop(lambda n, _: n != 1, step, (start, torch.zeros_like(start)))[1]


@pytest.mark.parametrize(("start", "steps"), [(27, 111), (1, 0)])
def test_a_loop_whose_length_depends_on_data(start, steps):
    assert run_compiled(collatz_steps, torch.tensor(start), instruction="stablehlo.while")[0].item() == steps


@pytest.mark.parametrize("counter", [lambda: 0, lambda: torch.tensor(0)], ids=["int", "cpu tensor"])
def test_a_counter_from_the_host_moves_to_the_device(counter):
    def function(x):
        return torch.while_loop(lambda i, _: i < 4, lambda i, x: (i + 1, x * 2 + i), (counter(), x))

    assert run_compiled(lambda x: function(x)[1], torch.ones(2), instruction="stablehlo.while")[0].tolist() == [27, 27]
    count, _ = compiled(function)(torch.ones(2).to("tpu"))
    assert count == 4
    assert type(count) is type(counter())


def test_what_no_program_can_hold_runs_between_programs():
    x = torch.arange(12.0).reshape(4, 3)

    def sum_rows(x):
        def step(i, total):
            torch._check(i >= 0)
            torch._check(i < 4)
            return i + 1, total + x[i]

        return torch.while_loop(lambda i, _: i < 4, step, (0, torch.zeros_like(x[0])))[1]

    assert_same(compiled(sum_rows)(x.to("tpu")), x.sum(0))
    ragged = compiled(lambda x: torch.cond(x.sum() > 0, lambda x: x[:1] * 2, lambda x: x[:3] * 3, (x,)).sum(0))
    assert_same((ragged(x.to("tpu")), ragged(-x.to("tpu"))), (x[0] * 2, -3 * x[:3].sum(0)))


def test_the_gradient_of_a_while_loop():
    def function(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * x,), (x,))[0]

    x = torch.tensor([1.5, 2.0], requires_grad=True)
    on_device = moved(x)
    assert_same(gradients([compiled(function)(on_device)], on_device), gradients([x**8], x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradient(reverse):
    def cell(state, row, weight):
        state = (state @ weight + row).tanh()
        return state, state.sum(1)

    def function(state, rows, weight):
        return scan(lambda state, row: cell(state, row, weight), state, rows, reverse=reverse)

    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 4), (5, 2, 4), (4, 4)]]
    results, on_device = run_compiled(function, *inputs, instruction="stablehlo.while")
    state, sums = inputs[0], [None] * 5
    for index in reversed(range(5)) if reverse else range(5):
        state, sums[index] = cell(state, inputs[1][index], inputs[2])
    expected = state, torch.stack(sums)
    assert_same((results, gradients(results, on_device)), (expected, gradients(expected, inputs)), atol=1e-4, rtol=1e-4)


def test_torchtpus_annotation_reverses_a_scan():
    def function(x):
        with torch.fx.traceback.annotate({"torch_tpu_scan_reverse": True}):
            return scan(lambda total, row: (total + row, total * 1), torch.zeros_like(x[0]), x)[1]

    assert compiled(function)(torch.tensor([1.0, 2.0, 4.0]).to("tpu")).tolist() == [6, 4, 0]


def test_map():
    x = torch.randn(3, 4)
    assert_same(
        run_compiled(lambda x: map_rows(lambda row: row.cumsum(0), x), x, instruction="stablehlo.while")[0], x.cumsum(1)
    )


def test_each_iteration_draws_new_numbers():
    def noise(row):
        return scan(lambda carry, x: (carry + 1, torch.rand_like(x)), torch.zeros_like(row[0]), row)[1]

    function = compiled(lambda x: map_rows(noise, x))
    drawn = torch.cat([function(torch.zeros(6, 6, 4, dtype=torch.float64).to("tpu")).cpu() for _ in range(2)])
    assert drawn.unique().numel() == drawn.numel()


def test_an_index_is_checked_only_where_it_is_used():
    def function(table, indices, wanted):
        def look_up(index):
            return torch.cond(wanted, lambda: F.embedding(index, table), lambda: table[0] * 0, ())

        return map_rows(look_up, indices)

    on_device, (table, indices) = compiled(function), moved((torch.ones(4, 2), torch.tensor([1, 9, 2])))
    assert on_device(table, indices, torch.tensor(False).to("tpu")).sum().item() == 0
    with pytest.raises(IndexError, match="embedding"):
        on_device(table, indices, torch.tensor(True).to("tpu")).cpu()


def test_control_flow_serves_padded_sizes():
    def function(x):
        def step(total, row):
            return total + row.softmax(0), torch.cond(row.sum() > 0, lambda: row.flip(0), lambda: row - row.mean(), ())

        return scan(step, torch.zeros_like(x[0]), x)

    on_device = compiled(function, dynamic=True)
    with counted() as growth:
        for rows, columns in [(3, 5), (4, 7), (9, 6), (20, 33), (5, 100)]:
            x = torch.randn(rows, columns)
            chosen = torch.where(x.sum(1, keepdim=True) > 0, x.flip(1), x - x.mean(1, keepdim=True))
            assert_same(on_device(x.to("tpu")), (x.softmax(1).sum(0), chosen))
    assert (growth["programs"], growth["padding_faults"]) == (2, 0)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        return x + super().forward(x).tanh()


def test_depth_costs_no_compiles():
    """The benchmark `compile_depth` times these."""

    def scanned(depth):
        def forward(x, weights):
            return scan(lambda x, weight: ((x @ weight).tanh(), x.sum()), x, weights)[0]

        # Otherwise the second depth may look like a batch's new size, and be padded.
        testing.forget_programs()
        with torch.tpu.explain() as explanation:
            compiled(forward, dynamic=False)(*moved((torch.randn(2, 8), torch.randn(depth, 8, 8))))
        return [text.count("\n") for text in programs_in(explanation)]

    assert scanned(32) == scanned(2)

    net = nn.Sequential(*(Block() for _ in range(32)))
    on_device, x = copy.deepcopy(net).to("tpu"), torch.randn(2, 8, requires_grad=True)
    for block in on_device:
        block.compile()
    with counted() as growth:
        y = on_device(moved(x))
    assert growth["programs"] == 1
    assert_same(y, net(x))


def test_nested_regions_are_one_program():
    @torch.compiler.nested_compile_region
    def block(x, weight):
        return (x @ weight).tanh()

    def function(x, weight):
        return block(block(x, weight), weight)

    inputs = torch.randn(2, 4), torch.randn(4, 4, requires_grad=True)
    result, on_device = run_compiled(function, *inputs, instruction="stablehlo.tanh")
    assert_same(gradients([result], on_device[1]), gradients([function(*inputs)], inputs[1]))
