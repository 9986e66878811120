"""torch.compile: one program for each graph, with eager mode's results."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from systolic import testing
from tests import versions
from tests.support import (
    assert_one_native_call,
    assert_same,
    compiled,
    counted,
    donors_in,
    moved,
    programs_in,
    run_python,
)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4))


@pytest.mark.parametrize(
    "keywords", [{"backend": "tpu"}, {}, {"mode": "reduce-overhead"}, {"backend": "tpu", "mode": "max-autotune"}]
)
def test_a_graph_is_one_native_call(keywords, mode):
    net, x = small_net().eval().requires_grad_(False), torch.randn(5, 8)
    on_device = torch.compile(copy.deepcopy(net).to("tpu"), **keywords)
    on_device(x.to("tpu"))
    assert_same(assert_one_native_call(on_device, x.to("tpu")), net(x))


@pytest.mark.parametrize(
    "make_optimizer",
    [functools.partial(torch.optim.SGD, momentum=0.9), functools.partial(torch.optim.AdamW, eps=1e-3)],
    ids=["SGD", "AdamW"],
)
def test_training_with_a_compiled_optimizer_and_a_schedule(make_optimizer, mode):
    def train(net, wrap, device):
        optimizer = make_optimizer(net.parameters(), lr=torch.tensor(0.02))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        forward, update, launches = wrap(net), wrap(lambda: optimizer.step()), []  # noqa: PLW0108
        for step in range(5):
            optimizer.zero_grad()
            forward(
                torch.randn(6, 8, generator=torch.Generator().manual_seed(step)).to(device)
            ).square().mean().backward()
            with counted() as growth:
                update()
            launches.append((growth["launches"], growth["programs"], growth["host_reads"]))
            schedule.step()
        return net.state_dict(), launches

    state, launches = train(small_net().to("tpu"), torch.compile, "tpu")
    assert_same(state, train(small_net(), lambda function: function, "cpu")[0], atol=1e-4, rtol=1e-4)
    assert launches[-1] == (1, 0, 0)


def test_changed_inputs_are_donated():
    def write(cache, position, row):
        cache.index_copy_(0, position, row)
        return cache.sum(0)

    step, cache, expected = compiled(write), torch.zeros(64, 32).to("tpu"), torch.zeros(64, 32)
    view, snapshot = cache[3], None
    with torch.tpu.explain() as explanation:
        for index in range(5):
            arguments = torch.tensor([index]), torch.randn(1, 32)
            assert_same(step(cache, *moved(arguments)), write(expected, *arguments))
            snapshot = (cache.clone(), expected.clone()) if index == 3 else snapshot
    assert donors_in(programs_in(explanation)[0])
    assert_same((cache, view, snapshot[0]), (expected, expected[3], snapshot[1]))


VIEWS = {
    "transposed": lambda base: (base.T, base + 1),
    "slices of one": lambda base: (base[:3], base[3:]),
    "overlapping": lambda base: (base[1:5], base[2:]),
    "the same twice": lambda base: (base, base),
    "strided and expanded": lambda base: (base[::2, 1::2], base[0, :3].clone().expand(3, 3)),
    "one on the cpu": lambda base: (base, torch.tensor(1.5)),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_inputs_that_are_views_and_outputs_that_alias_them(views, mode):
    def function(x, y):
        x.mul_(2)
        total = x + y
        return total, x[1], x, total.T

    def run(wrapped, device):
        base = torch.arange(36.0).reshape(6, 6).to(device)
        for _ in range(2):
            total, row, same, transposed = wrapped(*views(base))
        row.add_(1)
        transposed.sub_(5)
        return base, total, same

    assert_same(run(compiled(function), "tpu"), run(function, "cpu"))


def test_conjugate_views():
    def function(x):
        return x * 2j, x.conj(), (x + 1).conj(), (x * 2).conj().imag

    x = torch.randn(3, dtype=torch.complex64)
    assert_same(compiled(function)(x.to("tpu").conj()), function(x.conj()))


def test_backward_twice():
    x = moved(torch.zeros(3, requires_grad=True))
    y = compiled(lambda x: x.sin().exp().sum())(x)
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_batches_sliced_from_one_tensor_share_programs():
    data, function = torch.randn(80, 4), compiled(lambda x: x.tanh().sum(1))
    on_device = data.to("tpu")
    with counted() as growth:
        for start in range(0, 80, 4):
            assert_same(function(on_device[start : start + 4]), data[start : start + 4].tanh().sum(1))
    assert growth["programs"] <= 2


def test_work_on_the_cpu_within_a_graph(mode):
    def function(x, offsets, counter):
        counter.add_(1)
        y = x[torch.tensor([2, 0])] * counter + (offsets * 2).to(x.device) + torch.arange(4).to(x.device)
        return y, y.sum(0).cpu() + offsets, torch.ones(2)

    on_device, counters = compiled(function), (torch.zeros(()), torch.zeros(()))
    for _ in range(3):
        x, offsets = torch.randn(3, 4), torch.randn(4)
        results = on_device(x.to("tpu"), offsets, counters[0])
        assert [result.device.type for result in results] == ["tpu", "cpu", "cpu"]
        assert_same(results, function(x, offsets, counters[1]))
        results[2].zero_()
    assert counters[0] == 3


def test_changing_python_numbers_share_a_program():
    function, x = compiled(lambda x, scale, shift: x * scale + shift), torch.randn(4)
    with counted() as growth:
        for step in range(12):
            assert_same(function(x.to("tpu"), 0.5 + step, step + 2), x * (0.5 + step) + step + 2)
    assert growth["programs"] == 2


def test_a_graph_may_use_streams():
    side = torch.Stream("tpu")

    def returning_it(x):
        return x + 1, torch.accelerator.current_stream()

    def waiting_for_it(x):
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            return x * 2

    x = torch.arange(3.0)
    for _ in range(2):
        assert_same(compiled(torch.neg)(x.to("tpu")), -x)
        result, stream = compiled(returning_it)(x.to("tpu"))
        assert stream == torch.accelerator.current_stream()
        assert_same(compiled(waiting_for_it)(result), (x + 1) * 2)


def test_literals_are_constants_and_divide_exactly():
    def function(x):
        return (
            x.div(41.0, rounding_mode="trunc"),
            x // 41.0,
            x % 41.0,
            x.fmod(41.0),
            (x / 41.0).long(),
            x.long() / 41,
            x / torch.full_like(x, 41),
        )

    x = torch.arange(1.0, 500.0) * 41
    with torch.tpu.explain() as explanation:
        assert_same(compiled(function)(x.to("tpu")), function(x), rtol=0, atol=0)
    assert "ui32" not in programs_in(explanation)[0]


def test_graph_breaks_and_data_dependent_ops(mode):
    def function(x):
        y = x.sin()
        if y.sum() > 0:
            y = -y
        return y[y > 0].cumsum(0) * x.max().item()

    for fullgraph, body in [(False, function), (True, lambda x: x[x > 0].cumsum(0) * x.max().item())]:
        on_device = compiled(body, fullgraph=fullgraph)
        for seed in range(4):
            x = torch.randn(16, generator=torch.Generator().manual_seed(seed))
            assert_same(on_device(x.to("tpu")), body(x))


def test_random_numbers_are_eager_modes(mode):
    def function(x):
        return F.dropout(x, 0.5), F.dropout(x, 0.5), torch.randn_like(x), torch.randint(100, (8,), device=x.device)

    x, on_device = torch.ones(16, 16).to("tpu"), compiled(function)
    torch.manual_seed(3)
    first, second = on_device(x), assert_one_native_call(on_device, x)
    assert not any(map(torch.equal, (first[0], *first), (first[1], *second)))
    torch.manual_seed(3)
    assert_same((first, second), (function(x), function(x)))


def test_autocast_and_precision():
    net, x = small_net().to("tpu"), torch.randn(6, 8).to("tpu")
    with torch.autocast("tpu"):
        actual, expected = compiled(net)(x), net(x)
    assert actual.dtype == torch.bfloat16
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(each.sum(), net[0].weight) for each in (actual, expected)), atol=0.05, rtol=0.05)

    square = compiled(lambda x: x.T @ x)
    with torch.tpu.explain() as explanation:
        square(x)
        with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
            square(x)
    assert ["HIGHEST" in text for text in programs_in(explanation)] == [False, True]


def test_checkpointing_replays_dropout_and_saves_less():
    def block(x, weight):
        for _ in range(4):
            x = (x @ weight).tanh()
        return F.dropout(x, 0.5) @ weight

    def run(function):
        torch.manual_seed(0)
        x, weight = moved([torch.randn(32, 32, requires_grad=True) for _ in range(2)])
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda x: x):
            loss = function(x, weight).sum()
        return torch.autograd.grad(loss, (x, weight)), len(saved)

    grads, saved = run(compiled(lambda *inputs: checkpoint(block, *inputs, use_reentrant=False)))
    expected, saved_without = run(compiled(block))
    assert_same(grads, expected, atol=1e-3, rtol=1e-3)
    assert saved < saved_without


SCALE = [1.0]


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * SCALE[0]


@torch.library.custom_op("tests::negate_in_numpy", mutates_args=("x",))
def negate_in_numpy(x: torch.Tensor) -> None:
    x.copy_(torch.from_numpy(-x.cpu().numpy()))


scaled.register_fake(torch.empty_like)
scaled.register_autograd(lambda _, grad: scaled(grad))


def test_custom_ops_run_on_each_call_within_the_one_program(mode):
    function, x = compiled(lambda x: scaled(x.sin()).exp()), torch.randn(4, requires_grad=True)
    on_device = moved(x)
    for SCALE[0] in (2.0, 3.0):
        with counted() as growth:
            y = function(on_device)
        assert growth["launches"] == 1
        assert_same(
            (y, torch.autograd.grad(y.sum(), on_device)),
            ((x.sin() * SCALE[0]).exp(), torch.autograd.grad((x.sin() * SCALE[0]).exp().sum(), x)),
        )

    state = torch.ones(3).to("tpu")
    assert compiled(lambda x: (negate_in_numpy(x), x + 3)[1])(state).tolist() == [2, 2, 2]
    assert state.tolist() == [-1, -1, -1]


def test_an_op_that_falls_back_runs_between_programs():
    x = torch.randn(3, 3)
    library = torch.library.Library("tests", "FRAGMENT")
    library.define("cpu_only(Tensor x) -> Tensor")
    library.impl("cpu_only", torch.neg, "CPU")
    library.impl("cpu_only", torch.empty_like, "Meta")
    function = compiled(lambda x: torch.ops.tests.cpu_only(x + 1) * 2)
    with pytest.raises(NotImplementedError, match=r"tests::cpu_only[\s\S]*test_compile.py"):
        function(x.to("tpu"))
    with torch.tpu.fallback_mode(torch.tpu.FallbackMode.ALLOW_FALLBACK):
        assert_same(function(x.to("tpu")), -(x + 1) * 2)


def test_layouts_that_the_tracer_did_not_foresee():
    def function(x, weight):
        y = F.conv2d(x, weight)
        return y.view(2, -1), y.as_strided((4, 3), (5, 2), 1) + 0

    x, weight = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    channels_last = x.to("tpu", memory_format=torch.channels_last)
    assert_same(compiled(function)(channels_last, weight.to("tpu")), function(x, weight), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_assigned_data_outlives_the_graph(requires_grad):
    def function(x, y):
        x.data = y + 1
        return x * 2

    x, y = torch.zeros(3, device="tpu", requires_grad=requires_grad), torch.arange(3.0, device="tpu")
    assert torch.compile(function)(x, y).tolist() == [2, 4, 6]
    assert x.tolist() == [1, 2, 3]


@versions.needs_torch("2.13", "cannot trace a recurrent layer")
def test_recurrent_layers_compile_whole():
    lstm, x = nn.LSTM(4, 5), torch.randn(3, 2, 4)
    on_device = torch.compile(copy.deepcopy(lstm).to("tpu"), fullgraph=True)
    assert_same(on_device(x.to("tpu")), lstm(x))


def test_a_whole_graph_may_ask_about_the_device():
    def function(x):
        properties = torch.tpu.get_device_properties(x.device)
        answers = properties.major, properties.total_memory % 1000
        return [x + each for each in (*answers, len(torch.tpu.get_device_name()), *torch.tpu.get_device_capability())]

    x = torch.ones(2).to("tpu")
    assert [each.tolist() for each in torch.compile(function, fullgraph=True)(x)] == [
        each.tolist() for each in function(x)
    ]


def test_a_compiled_function_sees_the_runtime_start():
    run_python("""
import torch
function = torch.compile(lambda x: x + torch.tpu.is_initialized(), backend="eager")
assert function(torch.zeros(())) == 0
torch.tpu.init()
assert function(torch.zeros(())) == 1
""")


@versions.needs_torch("2.12", "cannot trace a synchronization")
def test_a_whole_graph_may_synchronize():
    @torch.compile(fullgraph=True)
    def function(table, index):
        rows = F.embedding(index, table)
        torch.tpu.synchronize()
        return rows * 2

    table = torch.ones(4, 2).to("tpu")
    assert function(table, torch.tensor([1]).to("tpu")).tolist() == [[2, 2]]
    # Nothing is read here, so only a call that waited for the device can know of the bad index.
    with pytest.raises(IndexError, match="embedding"):
        function(table, torch.tensor([4]).to("tpu"))


def test_graphs_without_the_device_go_where_they_went(monkeypatch):
    from torch._inductor import compile_fx

    seen = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, *_, **__: seen.append(graph) or graph)
    function = torch.compile(lambda x: x + 1)
    assert function(torch.ones(1).to("tpu")).tolist() == [2]
    assert not seen
    assert function(torch.ones(1)).tolist() == [2]
    assert len(seen) == 1
    assert compiled(lambda x: x * 2)(torch.ones(1)).device.type == "cpu"
    assert torch.compile(lambda: torch.ones(2, device="tpu") * 3)().tolist() == [3, 3]


def test_a_bad_index_is_raised_at_the_read(mode):
    lookup, table = compiled(lambda table, index: F.embedding(index, table) * 2), torch.ones(4, 2).to("tpu")
    with pytest.raises(IndexError, match="embedding"):
        lookup(table, torch.tensor([4]).to("tpu")).cpu()
    assert lookup(table, torch.tensor([3]).to("tpu")).tolist() == [[2, 2]]


def test_an_assertion_on_a_tensor_is_checked_on_the_device():
    def function(x):
        torch._assert_async((x > 0).all(), "must be positive")
        return x.log()

    on_device = compiled(function)
    with pytest.raises(RuntimeError, match="must be positive"):
        on_device(torch.zeros(2).to("tpu")).cpu()
    assert assert_one_native_call(on_device, torch.ones(2).to("tpu")).tolist() == [0, 0]


def line_of(function, offset):
    return f"test_compile.py:{function.__code__.co_firstlineno + offset}"


def test_a_failure_in_lowering_names_the_op_and_the_line():
    def function(x):
        y = x + 1
        return y.to(torch.float4_e2m1fn_x2)

    with pytest.raises(NotImplementedError, match=rf"aten::_to_copy, from .*{line_of(function, 2)}"):
        compiled(function)(torch.ones(2).to("tpu"))


def test_a_failure_in_xla_names_the_op_and_the_line_and_loses_nothing():
    def function(x):
        y = x[1:]
        y.mul_(2)

    x, on_device = torch.ones(3).to("tpu"), compiled(function)
    with (
        pytest.raises(RuntimeError, match=rf"no_such_option[\s\S]*aten::mul.Tensor, from .*{line_of(function, 2)}"),
        torch.tpu.compiler.custom_compiler_options({"xla_no_such_option": "1"}),
    ):
        on_device(x)
    on_device(x)
    assert x.tolist() == [1, 2, 2]


@pytest.mark.parametrize("backend", [{"backend": "tpu"}, {}])
def test_options(backend):
    x, reports = torch.ones(3, requires_grad=True), []
    options = {"debug_callback": reports.append, "name": 'my "net"\n'}
    torch.compile(lambda x: x.sin(), options=options, **backend)(moved(x)).sum().backward()
    (report,) = reports
    assert "sin" in report.pre_autograd_fx_code[0]
    assert "aten.cos" in report.post_autograd_fx_backward_code[0]
    assert report.stablehlo_forward_text[0].startswith(r'module @"my \22net\22\0A"')
    assert "stablehlo.cosine" in report.stablehlo_backward_text[0]
    for bad in [{"num_dynamic_buckets": 0}, {"bucket_size": 0}]:
        with pytest.raises(RuntimeError, match=f"ValueError: .*{next(iter(bad))} must be"):
            torch.compile(lambda x: x.cos(), options=bad, **backend)(moved(x))
    with pytest.warns(UserWarning, match="num_dynamic_buckets has no effect"):
        assert_same(torch.compile(lambda x: x.tan(), options={"num_dynamic_buckets": 2}, **backend)(moved(x)), x.tan())


@pytest.mark.parametrize("backend", [{"backend": "tpu"}, {}])
def test_a_mode_chooses_the_compilers_effort(backend):
    x = torch.ones(3).to("tpu")
    for mode, programs in [(None, 1), ("reduce-overhead", 0), ("max-autotune", 1), ("max-autotune-no-cudagraphs", 0)]:
        with counted() as growth:
            assert torch.compile(lambda x: x.tanh() * 0, mode=mode, **backend)(x).tolist() == [0, 0, 0]
        assert growth["programs"] == programs
    with pytest.raises(RuntimeError, match="fastest"):
        torch.compile(lambda x: x.cos(), mode="fastest", **backend)(x)


@pytest.mark.parametrize(("is_bounded", "programs"), [(True, 2), (False, 5)])
def test_bounded_dynamism_says_whether_lengths_are_padded(is_bounded, programs):
    function = torch.compile(lambda x: x.tanh().sum(), options={"bounded_dynamism": is_bounded})
    inputs = [torch.zeros(length).to("tpu") for length in range(5, 10)]
    with counted() as growth:
        assert [function(x).item() for x in inputs] == [0] * 5
    assert growth["programs"] == programs


def test_async_compile_runs_nothing_at_first():
    x, function = torch.ones(3).to("tpu"), compiled(lambda x: x.add_(1), options={"async_compile": True})
    with pytest.raises(torch.tpu.compiler.AsyncCompilationSubmitted) as submitted:
        function(x)
    submitted.value.resolve()
    assert x.tolist() == [1, 1, 1]
    with counted() as growth:
        function(x)
    assert (x.tolist(), growth["programs"]) == ([2, 2, 2], 0)


def test_a_static_graph_takes_padded_inputs():
    x = torch.randn(5, 3)
    assert_same(compiled(lambda x: x.softmax(0).mean(0))(testing.upload_padded(x)), x.softmax(0).mean(0))


def test_a_second_process_compiles_nothing_and_skips_autograd_tracing(tmp_path):
    script = """
        import torch
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.LayerNorm(4))
        net.to("tpu")
        scaled = torch.compile(lambda x: net(x) * torch.tensor([1.0, 2.0, 3.0, 4.0], device="tpu"))
        for length in (3, 5, 9):
            loss = scaled(torch.randn(length, 4).to("tpu")).sin().sum()
            loss.backward()
        cache = torch._dynamo.utils.counters["aot_autograd"]
        print(loss.item(), torch.tpu.stats()["compiles"], cache["autograd_cache_hit"], cache["autograd_cache_miss"])
    """
    env = {"TORCH_TPU_CACHE_DIR": tmp_path / "xla", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "torch"}
    first, second = (run_python(script, env).stdout.split() for _ in range(2))
    assert int(first[1]) > 0
    assert (first[2:], second) == (["0", "2"], [first[0], "0", "2", "0"])


def test_ops_that_pytorchs_tracer_would_refuse():
    def function(x, experts, ends, weight):
        hidden = torch._grouped_mm(x, experts, ends)
        return torch.lstm_cell(hidden, (hidden, hidden), weight, weight)

    given = torch.randn(8, 4), torch.randn(2, 4, 4), torch.tensor([3, 8], dtype=torch.int32), torch.randn(16, 4)
    assert_same(torch.compile(function, fullgraph=True)(*moved(given)), function(*given))


def test_a_compiled_optimizer_is_one_native_call(fresh_dynamo):
    weights = [torch.ones(3, device=device, requires_grad=True) for device in ("tpu", "cpu")]
    optimizers = [torch.optim.Adam([weight], lr=0.1) for weight in weights]
    for weight in weights:
        weight.grad = torch.arange(3.0, device=weight.device)
    step = torch.compile(optimizers[0].step)
    for _ in range(3):
        step()
    assert_one_native_call(step)
    optimizers[0].step()
    for _ in range(5):
        optimizers[1].step()
    assert_same(*weights, rtol=1e-4, atol=1e-4)


def test_dynamo_does_not_trace_what_the_core_calls_between_graphs():
    run_python(
        """
        import torch

        traced = []

        @torch.compile
        def read(x):
            y = x * 2
            return y.tolist(), y.nonzero() + 1

        torch._dynamo.convert_frame.register_bytecode_hook(lambda code, _: traced.append(code.co_filename))
        with torch.tpu.explain():
            read(torch.ones(3, device="tpu"))
        assert set(traced) == {"<string>"}, traced
        """
    )
