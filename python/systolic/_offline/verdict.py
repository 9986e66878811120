"""Has libtpu compile a trace for a target, and turns its reply into a report."""

import math
import re
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from systolic import _C, _chips
from systolic._offline import sites
from systolic._offline.optimized import Cycles, count_cycles
from systolic._offline.tracing import Trace
from systolic.tpu.offline import OpCost, Report

_Result = TypeVar("_Result")
_SIZE = r"(\d{1,19}(?:\.\d+)?)([KMGTP]?)"


def judge(trace: Trace, target: str) -> Report:
    """Raises RuntimeError if libtpu refuses the program for any reason but its size."""
    job = _C.OfflineJob(trace.recorded.stablehlo(_C.PRINT_LOCATED, target), target, trace.recorded.device_count())
    chip = next(chip for chip in _chips.CHIPS if chip.target == job.chip)
    reply = _interruptibly(job.analyze)
    if "failure" in reply:
        raise RuntimeError(f"Cannot compile for {target}: {reply['failure'].decode(errors='replace')}")
    lines = reply.get("figures", b"").decode().splitlines()
    figures = {name: float(number) for name, _, number in (line.partition("\t") for line in lines)}
    limit = int(figures.get("device_memory_bytes_limit", chip.hbm_bytes // chip.devices_per_chip))
    stablehlo = trace.recorded.stablehlo(_C.PRINT_FOR_TPU, target)
    if "refusal" in reply:
        return _too_big(reply["refusal"].decode(errors="replace"), target, stablehlo, limit)

    cycles = count_cycles(reply["optimized"])
    clock_rate = chip.bf16_flops_per_device / chip.flops_per_cycle
    flops, once = max(figures.get("flops", 0.0), 0.0), cycles.with_each_loop_once
    arguments, temporaries = int(figures["arguments"]), int(figures["temporaries"] + figures["code"])
    outputs = int(figures["outputs"] - figures["aliased"])
    return Report(
        target,
        stablehlo,
        limit,
        arguments,
        outputs,
        temporaries,
        flops=flops,
        bytes_accessed=max(figures.get("bytes accessed", 0.0), 0.0),
        estimated_cycles=cycles.by_origin.total(),
        estimated_seconds=cycles.by_origin.total() / clock_rate,
        utilization=flops / (once * chip.flops_per_cycle) if once else 0.0,
        costliest_ops=tuple(
            OpCost(op, str(sites.numbered(site)), cycles.instructions[site, op], count / clock_rate)
            for (site, op), count in cycles.by_origin.most_common()
        ),
        left_out=_left_out(cycles),
    )


def store(stablehlo: str, target: str) -> None:
    """Puts the program where a machine with such a chip will find it."""
    _interruptibly(_C.OfflineJob(stablehlo, target).store)


def _interruptibly(compile_it: Callable[[], _Result]) -> _Result:
    outcome: futures.Future[_Result] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(compile_it())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result()
    except KeyboardInterrupt:
        _C.interrupt_offline_jobs()
        raise


def _too_big(refusal: str, target: str, stablehlo: str, limit: int) -> Report:
    amounts = re.search(rf"required for [^(]*\({_SIZE}\) exceeds available HBM", refusal) or re.search(
        rf"Used {_SIZE} of \S+ hbm", refusal
    )
    single = re.search(r"\(size=(\d+)\) would exceed memory.*space=hbm", refusal, re.DOTALL)
    if amounts:
        needed = int(float(amounts[1]) * 1024 ** " KMGTP".index(amounts[2] or " "))
    elif single:
        needed = int(single[1])
    else:
        raise RuntimeError(f"libtpu refused to compile the program for {target}: {refusal}")
    arguments, outputs = _signature_bytes(stablehlo)
    # The amount is rounded to four digits, which may take it below the limit.
    temporaries = max(max(needed, limit + 1) - arguments - outputs, 0)
    note = "The compiler stopped at the first sign that memory was short, so more may be needed."
    return Report(target, stablehlo, limit, arguments, outputs, temporaries, left_out=(note,))


def _signature_bytes(stablehlo: str) -> tuple[int, int]:
    """Those of the arguments, and of the outputs that take no argument's place, without the padding of tiles."""
    start = stablehlo.index("func.func @main")
    parameters, _, results = stablehlo[start : stablehlo.index("\n", start)].partition(" -> ")

    def total(types: str, suffix: str = "") -> int:
        pattern = rf"tensor<((?:\d+x)*)(complex<)?[a-z]+(\d+)\w*>+{suffix}"
        return sum(
            math.prod(map(int, dims.split("x")[:-1])) * max(int(bits) // 8, 1) * (2 if is_complex else 1)
            for dims, is_complex, bits in re.findall(pattern, types)
        )

    return total(parameters), total(results) - total(parameters, r" \{(?:jax.buffer_donor|tf.aliasing_output)")


def _left_out(cycles: Cycles) -> tuple[str, ...]:
    notes = ["The host's time, launches, transfers, and waits for copies between HBM and the chip's own memory."]
    if cycles.unestimated:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in cycles.unestimated.most_common())
        notes.append(f"Instructions for which the compiler gives no cycles: {kinds}.")
    if cycles.counted_loops:
        notes.append(f"FLOPs and bytes count the bodies of {cycles.counted_loops} loops once; the time has every pass.")
    if cycles.open_loops:
        notes.append(f"All but one pass of {cycles.open_loops} loops whose length is known only when they run.")
    if cycles.branches:
        notes.append(f"The quicker side of {cycles.branches} branches.")
    return tuple(notes)
