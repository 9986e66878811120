"""TORCH_TPU_CHECK_TARGET as a user meets it. tests/c/test_check.c covers the worker's life and death."""

from tests.compiling import run_job
from tests.support import needs_libtpu, run_python

pytestmark = needs_libtpu

REPORT_FAILURE = """
import torch
try:
    (torch.ones(3, device="tpu") + 1).cpu()
except Exception as error:
    print(type(error).__name__, error)
"""


def test_each_program_is_checked_once_for_each_target(tmp_path):
    first = run_job(tmp_path, TORCH_TPU_CHECK_TARGET="v5e-1")
    programs = first.stats["compiles"]
    assert first.stats["checks"] == programs > 0
    # The programs now come from the disk, and only two of the targets are new.
    second = run_job(tmp_path, TORCH_TPU_CHECK_TARGET="v5e-1, v6e-1, v5p-8")
    assert (second.stats["compiles"], second.stats["checks"]) == (0, 2 * programs)
    assert first.warnings == second.warnings == []


def test_a_refusal_raises_with_the_target_and_the_reason():
    # Unlike any op, an unknown flag is sure to stay unacceptable to libtpu.
    env = {"TORCH_TPU_CHECK_TARGET": "v6e-1", "LIBTPU_INIT_ARGS": "--no_such_flag=1"}
    result = run_python(REPORT_FAILURE, env)
    assert result.stdout.startswith("RuntimeError")
    assert "v6e-1" in result.stdout
    assert "no_such_flag" in result.stdout
    assert "no_such_flag" not in result.stderr


def test_an_unknown_target_lists_the_known_ones():
    output = run_python(REPORT_FAILURE, {"TORCH_TPU_CHECK_TARGET": "v5e-3"}).stdout
    assert output.startswith("ValueError")
    assert "'v5e-3'; the known ones are v5e-1, v5e-4" in output


def test_compiled_graphs_with_control_flow_and_dynamic_shapes_are_accepted():
    code = """
        import torch
        from torch._higher_order_ops.scan import scan

        def function(table, ids):
            def step(total, index):
                row = torch.nn.functional.dropout(table[index], 0.5)
                return torch.cond(row.sum() > 0, torch.add, torch.sub, (total, row)), total.sum()

            total, sums = scan(step, torch.zeros_like(table[:1]), ids)
            return torch.while_loop(lambda x: x.abs().sum() > 1, lambda x: (x / 2,), (total,))[0], sums[1:]

        compiled, table = torch.compile(function, fullgraph=True), torch.randn(8, 4).to("tpu")
        for length in (5, 9):
            compiled(table, torch.randint(8, (length, 1)).to("tpu"))
        stats = torch.tpu.stats()
        assert stats["checks"] + stats["check_hits"] == 2 * stats["programs"] == 4, stats
    """
    run_python(code, {"TORCH_TPU_CHECK_TARGET": "v5e-1,v6e-1"})
