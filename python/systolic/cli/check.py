"""Tell whether a Hugging Face model fits on a TPU or an H100, and what it costs, with no device and no weights."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from systolic._base.units import flops_text, size_text, table_text, time_text
from systolic.cli import device

if TYPE_CHECKING:
    from systolic.tpu.offline import Report

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16", "f32": "float32", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a model's name on the hub, its folder, or its config.json")
    add("--target", action="extend", nargs="+", help="one or more, such as v5e-1,v6e-1,h100 (default: v6e-1)")
    add("--train", action="store_true", help="a training step with AdamW, and not a forward pass")
    add("--fsdp", action="store_true", help="shard the model over all of a target's devices, with FSDP2")
    add("--tensor-parallel", type=_positive, default=1, help="with --fsdp, the devices that share each product")
    add("--ranks", type=_positive, help="with --fsdp, trace a job of so many and list its collectives; compile nothing")
    add("--batch", type=_positive, default=1, help="for each device (default: 1)")
    add("--length", type=_positive, help="tokens (default: 1024, or as many as the model takes)")
    add("--dtype", type=_dtype_name, default="bfloat16", help="of the weights: bfloat16 (default), float16 or float32")
    add("--json", action="store_true", help="print the reports as JSON")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, but got {text!r}")
    return int(text)


def _dtype_name(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    if _DTYPES.get(name, name) not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"must be bfloat16, float16 or float32, but got {text!r}")
    return _DTYPES.get(name, name)


def run(arguments: argparse.Namespace) -> None:
    # A TPU or GPU that this machine may have is left to others.
    os.environ["TORCH_TPU_PLATFORM"] = "host"
    device.register()
    import torch

    from systolic._offline import compile_report, jobs, tracing, workloads
    from systolic._runtime import startup, targets
    from systolic.tpu import offline

    startup.start(announces=False)
    names = ",".join(arguments.target or ["v6e-1"]).replace(",", " ").split()
    if not names:
        raise ValueError("--target needs a name, such as v6e-1")
    if not arguments.fsdp and (arguments.ranks or arguments.tensor_parallel > 1):
        raise ValueError("--ranks and --tensor-parallel need --fsdp")
    facts: dict[str, Any] = {"model": arguments.model}
    facts |= {name: getattr(arguments, name) for name in ("dtype", "train", "fsdp", "tensor_parallel")}

    def build() -> Callable[[], object]:
        workload = workloads.build(arguments.model, arguments.batch, arguments.length, getattr(torch, arguments.dtype))
        facts.update(workload.facts())
        if torch.distributed.is_initialized():
            workload.shard(arguments.tensor_parallel)
        return workload.training_step() if arguments.train else workload.forward_pass()

    if arguments.ranks:
        if len(names) > 1:
            raise ValueError("--ranks traces for one kind of chip; give one target")
        job = offline.trace_job(build, arguments.ranks, names[0])
        print(json.dumps({**facts, "job": job.to_dict()}, indent=2) if arguments.json else f"{_title(facts)}\n\n{job}")
        return

    @functools.cache
    def traced(device_count: int) -> tracing.Trace:
        is_job = device_count > 1 or arguments.tensor_parallel > 1
        with jobs.fake_rank(0, device_count) if is_job else contextlib.nullcontext():
            return tracing.trace(build(), (), {})

    chosen = {target.name: target for target in map(targets.prepare, names)}
    reports = []
    for target in chosen.values():
        trace = traced(target.device_count if arguments.fsdp else 1)
        if sys.stderr.isatty():
            print(f"Compiling for {target.name}; a large model takes minutes", file=sys.stderr)
        reports.append(compile_report.for_trace(trace, target))

    if arguments.json:
        print(json.dumps({**facts, "reports": [report.to_dict() for report in reports]}, indent=2))
    else:
        compilers = " and ".join(dict.fromkeys(target.platform.plugin_title for target in chosen.values()))
        scope = "each device of a slice, with FSDP2" if arguments.fsdp else "one device"
        heading = f"{_title(facts)}\nCompiled by {compilers} for {scope}, and not run. Any times are estimates."
        print(heading, _table(reports), *reports, sep="\n\n")


def _title(facts: dict[str, Any]) -> str:
    work = "a training step with AdamW" if facts["train"] else "a forward pass"
    inputs = ", ".join(f"{name} {shape}" for name, shape in facts["inputs"].items())
    return f"{facts['architecture']}, {facts['parameters']:,} parameters in {facts['dtype']}: {work} on {inputs}"


def _table(reports: list["Report"]) -> str:
    def known(value: float | None, text: Callable[[float], str]) -> str:
        return "-" if value is None else text(value)

    rows = [["Target", "Fits", "HBM", "Limit", "Kernels", "Moved", "Work", "Estimated time", "Utilization"]]
    rows += [
        [
            report.target,
            "yes" if report.fits else f"no, by {size_text(report.excess_bytes)}",
            size_text(report.peak_hbm_bytes),
            size_text(report.hbm_limit_bytes),
            known(report.kernels, "{:,}".format),
            known(report.bytes_accessed, size_text),
            known(report.flops, flops_text),
            known(report.estimated_seconds, time_text),
            known(report.utilization, "{:.0%}".format),
        ]
        for report in reports
    ]
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return table_text(list(zip(*columns, strict=True)))
