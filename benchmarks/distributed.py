"""Data-parallel training steps on one process and on two, beside the CPU with Gloo.

Each process has one core and the same batch, so with free communication two would take as long as one. With two
processes every rank runs the contenders in the same turns.

Fusing gains nothing on the host, where a core has nothing to overlap a collective with.
"""

import contextlib
import copy
import json
import math
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks.timing import interleave, ratio, spread
from benchmarks.transformer_torch import ADAMW, LAYERS, LENGTH, VOCABULARY, WIDTH, Transformer

BATCH = 4
SCHEMES = ("DDP", "FSDP2")
CPU, CUT, FUSED = "PyTorch CPU", "Systolic, cut", "Systolic, fused"


def contender(scheme: str, place: str, group: dist.ProcessGroup, initial: Transformer) -> Callable[[], float]:
    device = "cpu" if place == CPU else "tpu"
    model: torch.nn.Module = copy.deepcopy(initial).to(device)
    if scheme == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(group.rank()))
    tokens, targets = (part.contiguous().to(device) for part in (text[:, :-1], text[:, 1:]))

    def train() -> torch.Tensor:
        loss = model(tokens, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = torch.tpu.distributed.spmd_safe(train) if place == FUSED else train

    def step() -> float:
        loss = run().item()
        torch.tpu.synchronize()
        return loss

    return step


def in_turn(step: Callable[[], float], takes_part: bool) -> Callable[[], None]:
    """A rank that sits out waits, so that one process has the machine to itself."""

    def run_and_meet() -> None:
        if takes_part:
            step()
        dist.all_reduce(torch.zeros(1))

    return run_and_meet


def measure(rounds: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])
    torch.set_num_threads(1)
    dist.init_process_group("cpu:gloo,tpu:tpu_dist")
    torch.tpu.eager_mode = torch.tpu.EagerMode.DEFER_AND_FUSE
    torch.manual_seed(0)
    initial, alone, contenders = Transformer(), dist.new_subgroups(1)[0], {}
    for scheme in SCHEMES:
        for count, group in ((1, alone), (2, dist.group.WORLD)):
            takes_part = dist.get_rank() < count
            steps = {place: contender(scheme, place, group, initial) for place in (CPU, CUT, FUSED)}
            losses = [[step() for _ in range(3)][-1] for step in steps.values() if takes_part]
            if not all(math.isclose(loss, losses[0], rel_tol=1e-3) for loss in losses):
                raise SystemExit(f"The third losses of {scheme} disagree: {losses}")
            contenders |= {f"{scheme}/{place}/{count}": in_turn(step, takes_part) for place, step in steps.items()}
    torch.tpu.stats()
    seconds = interleave(contenders, rounds)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


def run(rounds: int) -> None:
    print(
        f"distributed: {LAYERS} blocks of width {WIDTH}, {BATCH} x {LENGTH} tokens and one core a process, DeferAndFuse"
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    shared["RES_OPTIONS"] = "attempts:0"  # PyTorch's store would ask the name server for its peers' names.
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            command = [sys.executable, "-m", __name__, str(rounds)]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)))
        output = ranks[0].communicate()[0]
    if any(rank.returncode for rank in ranks):
        raise SystemExit("A rank failed")
    seconds = json.loads(output)
    for scheme in SCHEMES:
        times = {place: [seconds[f"{scheme}/{place}/{count}"] for count in (1, 2)] for place in (CPU, CUT, FUSED)}
        slowdowns = {place: [two / one for one, two in zip(*pair, strict=True)] for place, pair in times.items()}
        for place, pair in times.items():
            one, two = (spread([each * 1e3 for each in rounds_of], " ms") for rounds_of in pair)
            against = "" if place == CPU else f", {ratio(slowdowns[place], slowdowns[CPU])} the CPU's"
            print(f"  {scheme:<6}{place:<16} one {one}   two {two}   slowdown {spread(slowdowns[place], 'x')}{against}")


if __name__ == "__main__":
    measure(int(sys.argv[1]))
