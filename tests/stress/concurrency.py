"""Threads, signals and kills at random moments. Each function checks its own values."""

import concurrent.futures
import os
import random
import signal
import subprocess
import sys
import threading
import time

import torch

from tests import ROOT
from tests.support import assert_same

WORKERS = 8
MODES = list(torch.tpu.EagerMode)


def share_between_threads(turns):
    """All read one tensor and each other's pending results. Each also writes its own row of another."""
    weights, rows = torch.arange(16.0).view(4, 4), torch.zeros(WORKERS, 4, device="tpu")
    shared, board = weights.to("tpu"), [(weights, weights.to("tpu"))] * WORKERS

    def work(number):
        rng = random.Random(number)
        for turn in range(turns):
            with torch.tpu.set_eager_mode(rng.choice(MODES)):
                expected, actual = rng.choice(board)
                board[number] = ((expected @ weights + turn) % 7, (actual @ shared + turn) % 7)
                rows[number].add_(number)
                x = torch.ones(rng.randint(2, 9), 4, device="tpu", requires_grad=True)
                (x @ shared).sum().backward()
                if rng.random() < 0.3:
                    assert_same((actual, x.grad), (expected, weights.sum(1).expand_as(x)))

    with concurrent.futures.ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(work, range(WORKERS)))
    assert_same(rows, torch.arange(WORKERS * 1.0)[:, None].expand(-1, 4) * turns)


def interrupt(times):
    """Ctrl-C during ops, compiles, backward passes and reads. An op in place happens wholly or not at all."""
    # A shell starts its background jobs with the signal ignored, and Python leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng, counter, counted = random.Random(0), torch.zeros(64, device="tpu"), 0
    torch.ones(1, device="tpu", requires_grad=True).sum().backward()
    for _ in range(times):
        torch.tpu.eager_mode = rng.choice(MODES)
        timer = threading.Timer(rng.random() ** 3 * 0.1, os.kill, (os.getpid(), signal.SIGINT))
        try:
            deadline = time.monotonic() + 60
            timer.start()
            while True:
                assert time.monotonic() < deadline, "the signal was lost"
                counter.add_(1)
                counted += 1
                x = torch.ones(rng.randint(2, 400), 64, device="tpu", requires_grad=True)
                (x @ x.T).roll(rng.randrange(20), 0).sum().backward()
                assert x.grad[0, 0].item() == 2 * len(x)
        except KeyboardInterrupt:
            (value,) = set(counter.tolist())
        assert value - counted in (0, 1)
        counted = value


def use_the_cache(seed, programs):
    """Each order of these dimensions is another program."""
    rng, x = random.Random(seed), torch.arange(720.0).view(2, 3, 4, 5, 6)
    on_device = x.to("tpu")
    print("started", flush=True)
    for _ in range(programs):
        order = rng.sample(range(5), 5)
        assert_same(on_device.permute(order).cumsum(0), x.permute(order).cumsum(0))


def kill_on_one_cache(directory, kills):
    """The cache is small enough for the processes to be evicting each other's entries all the while."""
    environment = os.environ | {"TORCH_TPU_CACHE_DIR": str(directory), "TORCH_TPU_CACHE_MAX_BYTES": "300K"}
    rng, processes = random.Random(0), []

    def start(programs):
        code = f"from {__name__} import use_the_cache; use_the_cache({rng.randrange(3)}, {programs})"
        command = [sys.executable, "-c", code]
        processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE))
        return processes[-1]

    try:
        for _ in range(kills // WORKERS):
            victims = [start(10**9) for _ in range(WORKERS)]
            assert all(each.stdout.readline() == b"started\n" for each in victims)
            for each in victims:
                time.sleep(rng.random() * 0.4)
                each.kill()
                assert each.wait() == -signal.SIGKILL
        assert start(40).wait(timeout=300) == 0
    finally:
        for each in processes:
            each.kill()
            each.communicate()
