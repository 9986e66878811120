"""The eager modes as policies over one graph: when they cut, what a cut keeps, and what it donates."""

import random
import re
import threading

import pytest
import torch
from torch import nn

from systolic import testing
from tests.support import counted, donors_in, run_python

Mode = torch.tpu.EagerMode


@pytest.fixture
def fused():
    testing.forget_programs()
    with torch.tpu.set_eager_mode(Mode.DEFER_AND_FUSE):
        yield


def reasons(explanation):
    return [entry.reason for entry in explanation.entries if entry.kind == "cut"]


def pending():
    return torch.tpu.stats()["pending_ops"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "DEFER_NEVER"),
        ({"TORCH_TPU_DEFER_AND_FUSE": "1"}, "DEFER_AND_FUSE"),
        ({"TORCH_TPU_DEFER_AND_FUSE": "true", "TORCH_TPU_LAUNCH_BLOCKING": "1"}, "DEFER_NEVER_AND_LAUNCH_BLOCKING"),
    ],
)
def test_variables_choose_the_mode(environment, expected):
    assert run_python("import torch; print(torch.tpu.eager_mode.name)", environment).stdout.strip() == expected


def test_the_property_is_process_wide_and_a_block_is_not():
    def on_another_thread():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(torch.tpu.eager_mode))
        thread.start()
        thread.join()
        return seen[0]

    torch.tpu.eager_mode = Mode.DEFER_AND_FUSE
    try:
        with torch.tpu.set_eager_mode(Mode.DEFER_NEVER):
            with torch.tpu.set_eager_mode(Mode.DEFER_NEVER_AND_LAUNCH_BLOCKING):
                assert torch.tpu.eager_mode is Mode.DEFER_NEVER_AND_LAUNCH_BLOCKING
            assert (torch.tpu.eager_mode, on_another_thread()) == (Mode.DEFER_NEVER, Mode.DEFER_AND_FUSE)
        assert torch.tpu.eager_mode is Mode.DEFER_AND_FUSE
    finally:
        torch.tpu.eager_mode = Mode.DEFER_NEVER
    with pytest.raises(TypeError, match=r"EagerMode\.DEFER_AND_FUSE"):
        torch.tpu.eager_mode = "fuse"


def test_a_profile_may_end_inside_a_block():
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profile.start()
    with torch.tpu.set_eager_mode(Mode.DEFER_AND_FUSE):
        profile.stop()
        assert torch.tpu.eager_mode is Mode.DEFER_AND_FUSE


@pytest.mark.parametrize(("chosen", "launches"), list(zip(Mode, [3, 3, 1], strict=True)))
def test_launches_of_three_ops(chosen, launches):
    x = torch.ones(5).to("tpu")
    with torch.tpu.set_eager_mode(chosen), counted() as growth:
        assert ((x + 1) * 2).sum().item() == 20
    assert (growth["ops"], growth["launches"], growth["host_reads"]) == (3, launches, 1)


def test_mode_and_precision_hold_on_autograds_thread(fused):
    x = torch.randn(4, 4).to("tpu").requires_grad_()
    seen = []
    with torch.tpu.precision(torch.tpu.Precision.HIGHEST):
        loss = (x @ x).sum()
        loss.register_hook(lambda _: seen.append((threading.get_ident(), torch.tpu.eager_mode)))
        torch.tpu.synchronize()
        with torch.tpu.explain() as explanation:
            loss.backward()
    assert seen[0][0] != threading.get_ident()
    assert seen[0][1] is Mode.DEFER_AND_FUSE
    assert reasons(explanation) == ["autograd_post_backward"]
    assert "precision HIGHEST" in explanation.entries[0].stablehlo
    assert "precision DEFAULT" not in explanation.entries[0].stablehlo


@pytest.mark.parametrize(
    ("point", "reason"),
    [
        (lambda t: t.cpu(), ".cpu()"),
        (lambda t: t.tolist(), ".cpu()"),
        (lambda t: t.item(), "item()"),
        (bool, "item()"),
        (lambda t: torch.accelerator.synchronize(), "synchronize()"),
        (lambda t: torch.tpu.Event().record(), "synchronize()"),
    ],
)
def test_materialization_points(fused, point, reason):
    y = torch.ones(3).to("tpu").sum()
    assert pending() == 1
    with torch.tpu.explain() as explanation:
        point(y)
    assert (reasons(explanation), pending()) == ([reason], 0)


def test_a_read_cuts_only_what_it_needs_and_dead_ops_never_run(fused):
    x = torch.ones(3).to("tpu")
    needed, other, dead = x + 1, x * 2, x - 1
    del dead
    assert pending() == 2
    needed.cpu()
    assert (pending(), testing.buffer_extents(other)) == (1, None)
    assert other.tolist() == [2, 2, 2]


def test_only_referenced_results_are_outputs(fused):
    x = torch.ones(3).to("tpu")
    with torch.tpu.explain() as explanation:
        (x + 1).exp().neg().cpu()
    assert "-> (tensor<3xf32>) {" in explanation.entries[0].stablehlo


def test_an_input_is_donated_only_when_nothing_else_refers_to_it(mode):
    testing.forget_programs()

    def donates(x):
        with torch.tpu.explain() as explanation:
            x.add_(1).cpu()
        return bool(donors_in(explanation.entries[0].stablehlo))

    x = torch.zeros(6).to("tpu")
    kept = x.clone()
    assert not donates(x)
    assert donates(x)
    assert (x.tolist(), kept.tolist()) == ([2] * 6, [0] * 6)


def shift_and_unsqueeze(x):
    x[1:] = x[:-1] * 2
    return x.unsqueeze(1).clone()


def write_a_column_into_a_flat_copy(x):
    flat = x.flatten().clone()
    flat[128:256] = x[:, 1]
    return flat


def scatter_a_reversed_row(x):
    return x[None].index_copy(1, torch.tensor([3], device=x.device), x[3].flip(0)[None, None])


@pytest.mark.parametrize("function", [shift_and_unsqueeze, write_a_column_into_a_flat_copy, scatter_a_reversed_row])
def test_an_update_of_a_reshaped_tensor_reads_its_old_values(fused, function):
    x = torch.arange(768.0).view(128, 6)
    result = function(x.to("tpu"))
    assert torch.equal(result.cpu(), function(x))


def test_each_donor_goes_to_the_result_that_replaces_it(fused):
    weight, momentum, grad = (torch.full((7,), float(value)).to("tpu") for value in (1, 2, 3))
    with torch.tpu.explain() as explanation:
        # The weight is the first input but the last result, and the first result replaces nothing.
        decayed = weight + grad
        weight.sub_(momentum.mul_(0.5).add_(decayed))
        torch.tpu.synchronize()
    assert re.findall(r"%arg(\d): tensor<7xf32> {tf.aliasing_output = (\d)", explanation.entries[0].stablehlo) == [
        ("1", "2"),
        ("3", "1"),
    ]
    assert [each[0].item() for each in (decayed, momentum, weight)] == [4, 5, -4]


def test_a_tight_loop_is_cut_into_long_blocks_that_share_a_program():
    x = torch.ones(5).to("tpu")
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE), counted() as growth:
        for _ in range(330):
            x = (x + 1).abs()
    assert x[0].item() == 331
    assert growth["launches"] == 11
    assert growth["programs"] <= 3


@pytest.mark.parametrize("foreach", [True, False])
def test_a_learning_rate_schedule_compiles_nothing(mode, foreach):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    x = torch.randn(2, 4).to("tpu")

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            schedule.step()

    train(2)
    with counted() as growth:
        train(12)
    assert growth["programs"] == 0


def stack_of_layers(depth):
    torch.manual_seed(0)
    kinds = [lambda: nn.Linear(8, 8), nn.GELU, lambda: nn.LayerNorm(8), nn.Tanh, lambda: nn.Softmax(-1)]
    order = [0, 1, 0, 2, 3, 0, 4, 1, 2, 0, 3, 3, 0, 1, 4, 2, 0, 3]
    return nn.Sequential(*(kinds[kind]() for _ in range(depth) for kind in order))


def test_identical_layers_share_a_program(fused):
    x = torch.randn(2, 8)
    for depth, most_new_programs in ((4, 3), (24, 0)):
        model = stack_of_layers(depth)
        with torch.no_grad(), counted() as growth:
            torch.testing.assert_close(model(x), model.to("tpu")(x.to("tpu")).cpu())
        assert growth["programs"] <= most_new_programs
        assert growth["launches"] == depth


def test_cuts_are_the_same_on_every_run(fused):
    model, x = stack_of_layers(5).to("tpu"), torch.randn(2, 8).to("tpu")

    def cuts():
        model.zero_grad()
        with torch.tpu.explain() as explanation:
            model(x).sum().backward()
        return [(entry.reason, entry.program) for entry in explanation.entries if entry.kind == "cut"]

    while_compiling = cuts()
    torch.tpu.synchronize()
    assert "repeated_op_heuristic" in dict(while_compiling)
    assert cuts() == while_compiling


def scrambled_chain(x, length):
    """Few distinct ops, in an order that never repeats."""
    order = random.Random(0)
    for _ in range(length):
        x = order.choice([torch.sin, torch.cos, torch.neg, torch.abs, torch.tanh])(x)
    return x


def test_a_loop_that_never_reads_stays_bounded(fused):
    x = torch.zeros(4).to("tpu")
    for _ in range(20_000):
        x = x + 1
    assert pending() < 2 * 64  # two blocks of a tight loop
    assert x.tolist() == [20_000] * 4


def test_uploads_that_are_never_read_stay_bounded(fused):
    total, batch = torch.zeros(()).to("tpu"), torch.ones(16 << 20)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    for _ in range(12):
        total = total + batch.to("tpu").mean()
    assert torch.accelerator.max_memory_allocated() - before <= 6 * batch.nbytes
    assert total.item() == 12


def test_the_count_of_pending_ops_is_capped():
    # The capped program is still queued behind its stand-ins when the process ends, so this never compiles it.
    run_python(
        """
        import os, torch
        from systolic import _C
        from tests.test_modes import scrambled_chain

        with torch.tpu.explain() as explanation:
            y = scrambled_chain(torch.ones(4).to("tpu"), 8200)
        assert _C.stats()["pending_ops"] == 8
        assert "pending_op_limit" in str(explanation)
        os._exit(0)
        """,
        {"TORCH_TPU_DEFER_AND_FUSE": "1"},
    )


def test_quick_start_runs_small_programs_until_the_large_one_is_ready(fused):
    x = torch.randn(16)
    for expected in ({"quick_start"}, {".cpu()"}):
        with torch.tpu.explain() as explanation, counted():
            torch.testing.assert_close(scrambled_chain(x.to("tpu"), 150).cpu(), scrambled_chain(x, 150))
        assert set(reasons(explanation)) == expected


def test_deterministic_algorithms_turn_quick_start_off(fused):
    torch.use_deterministic_algorithms(True)
    try:
        with torch.tpu.explain() as explanation:
            scrambled_chain(torch.randn(16).to("tpu"), 150).cpu()
    finally:
        torch.use_deterministic_algorithms(False)
    assert reasons(explanation) == [".cpu()"]


def test_python_runs_ahead_of_the_compiler_and_ctrl_c_ends_a_wait():
    run_python(
        """
        import os, signal, threading, torch
        from systolic import _C
        from tests.test_modes import scrambled_chain

        torch.use_deterministic_algorithms(True)
        x = torch.randn(16)
        y = scrambled_chain(x.to("tpu"), 500)
        torch.tpu.Event().record()
        assert (_C.stats()["launches"], _C.stats()["compiles"]) == (1, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            y.cpu()
        except KeyboardInterrupt:
            assert _C.stats()["compiles"] == 0, "the wait outlasted the compile"
        else:
            raise AssertionError("not interrupted")
        torch.testing.assert_close(y.cpu(), scrambled_chain(x, 500))
        """,
        {"TORCH_TPU_DEFER_AND_FUSE": "1", "TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled"},
    )


def test_an_uncaught_error_does_not_wait_for_the_compiler(tmp_path):
    code = """
        import torch
        from tests.test_modes import scrambled_chain

        torch.use_deterministic_algorithms(True)
        y = scrambled_chain(torch.randn(16).to("tpu"), 8000)
        torch.tpu.Event().record()
        print("flushed")
        raise LookupError
        """
    result = run_python(code, {"TORCH_TPU_DEFER_AND_FUSE": "1", "TORCH_TPU_CACHE_DIR": tmp_path}, check=False)
    assert (result.returncode, result.stdout) == (1, "flushed\n")
    assert not list(tmp_path.rglob("*.program"))


def test_threads_share_one_compile(mode):
    testing.forget_programs()
    x = torch.randn(7, 11).to("tpu")
    results = []

    def work():
        with torch.tpu.set_eager_mode(mode):
            results.extend(x.exp().cpu() for _ in range(50))

    threads = [threading.Thread(target=work) for _ in range(4)]
    with counted() as growth:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert growth["programs"] == 1 or mode is Mode.DEFER_NEVER
    assert growth["compiles"] + growth["disk_hits"] == growth["programs"]
    torch.testing.assert_close(torch.stack(results), x.cpu().exp().expand(200, 7, 11))
