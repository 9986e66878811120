"""torch.tpu.profiler.named_scope."""

import html
import re
import threading

import pytest
import torch
from jax.interpreters import mlir
from jaxlib.mlir import ir
from torch.profiler import profile
from torch.tpu.profiler import named_scope

from systolic import testing
from tests.support import assert_same, compiled, counted, programs_in, run_python
from tests.test_profiler import BOTH, events_of

HOSTILE = 'a") \\22 loc("b\n\té日本%s{}'


def labels_in(*texts):
    """As MLIR reads them."""
    found = set()

    def note(operation):
        if isinstance(operation.location, ir.NameLoc):
            found.add(operation.location.name_str)
        return ir.WalkResult.ADVANCE

    for text in texts:
        with mlir.make_ir_context():
            ir.Module.parse(text).operation.walk(note)
    return found


def labels_of(function, *arguments):
    torch.tpu.synchronize()
    testing.forget_programs()
    with torch.tpu.explain() as explanation:
        function(*arguments).cpu()
    return labels_in(*programs_in(explanation))


@named_scope("in/ner")
def inner(x):
    return x.cos()


def nested(x):
    with named_scope("outer"):
        x = x.sin()
        with named_scope("outer"):
            x = inner(x)
        with named_scope(HOSTILE):
            x = x.tanh()
    return x.exp()


NESTED = {"outer/sin", "outer/outer/in/ner/cos", f"outer/{HOSTILE}/tanh"}


def test_eager_ops_carry_their_scopes(mode):
    x = torch.ones(3).to("tpu")
    assert labels_of(nested, x) == NESTED
    assert_same(nested(x), nested(x.cpu()))


def test_so_do_compiled_ones_within_the_callers(fresh_dynamo):
    function, x = compiled(nested), torch.ones(3).to("tpu")
    assert labels_of(named_scope("first")(function), x) == {f"first/{each}" for each in (*NESTED, "exp")}
    assert labels_of(function, x) == NESTED


def test_a_graph_break_a_branch_and_a_backward_pass(fresh_dynamo):
    def broken(x):
        with named_scope("a"):
            x = x.sin()
            torch._dynamo.graph_break()
            return inner(x)

    @named_scope("a")
    def branching(x):
        return torch.cond(x[0] > 0, inner, lambda x: x.sin(), (x,))

    x = torch.ones(3).to("tpu").requires_grad_()
    assert labels_of(compiled(broken, fullgraph=False), x) == {"a/sin", "a/in/ner/cos"}
    assert {"a/sin", "a/in/ner/cos"} <= labels_of(compiled(branching), x.detach())
    assert "in/ner/sin" in labels_of(lambda x: torch.autograd.grad(compiled(inner)(x).sum(), x)[0], x)


@pytest.mark.parametrize("strict", [False, True])
def test_and_exported_ones(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return nested(x)

    program = torch.export.export(Model(), (torch.ones(3),), strict=strict)
    assert labels_in(torch.tpu.export.to_stablehlo(program).text) == NESTED


def test_a_scope_is_in_no_key(tmp_path):
    x = torch.ones(5).to("tpu")
    x.sinh().cpu()
    with counted() as growth, named_scope("new"):
        x.sinh().cpu()
    assert growth["programs"] == 0
    code = """
        import contextlib, torch
        from systolic import testing
        x = torch.ones(5).to("tpu")
        for scope in (contextlib.nullcontext(), torch.tpu.profiler.named_scope('a")\\n')):
            with scope:
                x.sinh().cpu()
            testing.forget_programs()
        print(*map(torch.tpu.stats().get, ("programs", "compiles", "disk_hits")))
    """
    assert run_python(code, {"TORCH_TPU_CACHE_DIR": tmp_path}).stdout.split() == ["2", "1", "1"]


def test_a_trace_has_its_range_and_lists_it_with_the_ops(tmp_path, mode):
    x = torch.ones(3).to("tpu")
    with profile(activities=BOTH) as profiler:
        nested(x).cpu()
    events, tamed = events_of(profiler, tmp_path), re.sub(r'["\\\n\t]', "?", HOSTILE)
    ranges = {html.unescape(each["name"]) for each in events if each.get("cat") == "user_annotation"}
    assert ranges == {"outer", "in/ner", tamed}
    ops = ", ".join(each["args"]["ops"] for each in events if each.get("cat") == "kernel")
    assert ops == f"outer/sin, outer/outer/in/ner/cos, outer/{tamed}/tanh, exp"


def test_it_ends_with_an_exception_and_belongs_to_its_thread():
    x, seen = torch.ones(3).to("tpu"), []
    with pytest.raises(RuntimeError, match="size"), named_scope("failed"):
        x + x[:2]
    with named_scope("lone \ud800"):
        (thread := threading.Thread(target=lambda: seen.append(labels_of(torch.sin, x)))).start()
        thread.join()
        seen.append(labels_of(torch.sin, x))
    assert seen == [set(), {"lone ?/sin"}]


@pytest.mark.parametrize("name", ["", "a//b", "/a", "a/", "a@b", "a:b", "a\0", None, inner])
def test_a_name_that_makes_no_sense(name):
    with pytest.raises(ValueError if isinstance(name, str) else TypeError, match="scope's name"):
        named_scope(name)
