"""The seeded slice of the sweep. Unlike the sweep, it passes over the ops that the table does not have."""

import dataclasses

import pytest
import torch

from systolic.recording import Recording
from tests import versions
from tests.opinfo import catalog, known
from tests.opinfo.cases import ERRORS, FURTHER_VARIANTS, make_cases
from tests.opinfo.device import Device
from tests.opinfo.entry import DTYPES
from tests.opinfo.observe import invoke, place
from tests.opinfo.runner import check
from tests.opinfo.selection import cases_reaching_rows, seeded_cases, without_gaps

SHARDS = 8
COMPILED_STRIDE = 12
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def quick_compiles():
    """The samples are tiny, so their time is the compiler's. XLA's own passes still run; only LLVM's are skipped."""
    options = {
        "xla_backend_optimization_level": "0",
        "xla_cpu_parallel_codegen_split_count": "1",
        "xla_cpu_use_fusion_emitters": "False",
    }
    with torch.tpu.compiler.custom_compiler_options(options):
        yield


def rerun_command(case):
    options = f"--dtypes {case.dtype_name} --sample {case.index}{' --padded' if case.padded else ''}"
    return f"python -m tests.opinfo {case.entry.name} {options}"


def pytorch_can_trace(case):
    return not any(verdict.failure for verdict in check([case], Device("cpu", "compile")))


def assert_cases_pass(cases, mode="fuse"):
    fallbacks = torch.tpu.stats()["fallbacks"]
    verdicts = [verdict for verdict in check(cases, Device(mode=mode)) if not verdict.missing_op]
    if mode == "compile":
        verdicts = [verdict for verdict in verdicts if not verdict.failure or pytorch_can_trace(verdict.case)]
    if failures := [f"{verdict}\n    {rerun_command(verdict.case)}" for verdict in verdicts if verdict.failure]:
        pytest.fail("\n".join([f"{len(failures)} of {len(verdicts)} cases fail", *failures]), pytrace=False)
    assert verdicts, "every case met a missing op"
    assert torch.tpu.stats()["fallbacks"] == fallbacks
    return {verdict.case for verdict in verdicts}


@pytest.mark.slow
def test_every_row_of_the_op_table_is_compared_with_the_cpu():
    from systolic.testing import op_rows

    reaching = cases_reaching_rows(catalog.op_entries(), Device(), op_rows)
    passed = assert_cases_pass(dict.fromkeys(reaching.values()))
    # The table also has rows for the ops of other versions of PyTorch.
    absent = {name for name in versions.OPS_OF_SOME_VERSIONS if not hasattr(torch.ops.aten, name)}
    if unreached := [row for row in op_rows() if row.split(".")[0] not in absent and reaching.get(row) not in passed]:
        pytest.fail(f"No sample reaches {', '.join(unreached)}. Add some in tests/opinfo/extra/.", pytrace=False)


@pytest.mark.parametrize("shard", [0, 1, *(pytest.param(each, marks=pytest.mark.slow) for each in range(2, SHARDS))])
def test_seeded_cases(shard):
    assert_cases_pass(case for entry in catalog.all_entries()[shard::SHARDS] for case in seeded_cases(entry))


def test_seeded_cases_under_torch_compile():
    entries = catalog.op_entries()[::COMPILED_STRIDE]
    assert_cases_pass((case for entry in entries for case in seeded_cases(entry)[:1]), "compile")


@pytest.mark.slow
def test_strides_versions_and_casts():
    variants = [variant for variant in FURTHER_VARIANTS if not variant.startswith("grad")]
    samples = (make_cases(entry, torch.float32, variants=variants, max_samples=1) for entry in catalog.op_entries())
    assert_cases_pass((case for cases in samples for case in without_gaps(cases)), "dry")


def test_error_inputs_raise_what_the_cpu_raises():
    assert_cases_pass(case for entry in catalog.all_entries() for case in without_gaps(make_cases(entry, None)))


@pytest.mark.parametrize("dtype", ["u8", "u32", "bool", "f8e5m2", "c128"])
def test_any_dtype_is_either_lowered_or_refused(dtype):
    """Whether or not the CPU takes it. Nothing is compiled, so this finds hangs, crashes and internal errors."""

    def cast(tensor):
        return tensor.detach().to(DTYPES[dtype]) if tensor.is_floating_point() else tensor

    faults, lowered = [], 0
    for entry in catalog.op_entries():
        for case in make_cases(entry, torch.float32, variants=("plain",), max_samples=2):
            changed = dataclasses.replace(case, sample=case.sample.map_tensors(cast))
            try:
                Recording(lambda changed=changed: invoke(changed, place(changed, "tpu"))[1])
                lowered += 1
            except Exception as error:
                faults += [f"{entry.name} {changed}: {error}"] if "bug in Systolic" in str(error) else []
    assert lowered > 100
    assert faults == []


@versions.needs_torch("2.13", "lacks some of the entries")
def test_every_known_row_names_an_entry():
    units = [(entry.name, dtype) for entry in catalog.all_entries() for dtype in [*DTYPES, ERRORS]]
    assert [row.entries for row in known.TABLE if not any(row.covers(*unit) for unit in units)] == []
