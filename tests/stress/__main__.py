"""Runs the named stress tests at their full length, or all of them, and prints their figures."""

import argparse
import resource
import tempfile
import time

import torch

from systolic import testing
from tests.stress import concurrency, faults, soak


def fail_everything():
    for mode in (torch.tpu.EagerMode.DEFER_NEVER, torch.tpu.EagerMode.DEFER_AND_FUSE):
        for fault in testing.Fault:
            print(mode.name, fault.name, "{} faults, of which {} were raised".format(*faults.sweep(fault, mode)))


def kill():
    with tempfile.TemporaryDirectory() as directory:
        concurrency.kill_on_one_cache(directory, 40)


RUNS = {
    "defer": lambda: soak.defer(1_000_000),
    "chain": lambda: soak.differentiate_chain(100_000),
    "soak": lambda: print(*soak.train(100_000), sep="\n"),
    "faults": fail_everything,
    "threads": lambda: concurrency.share_between_threads(2_000),
    "interrupts": lambda: concurrency.interrupt(1_000),
    "kills": kill,
}


def main():
    parser = argparse.ArgumentParser("python -m tests.stress", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(RUNS))
    names = parser.parse_args().names or RUNS
    if unknown := set(names) - set(RUNS):
        parser.error(f"there is no {unknown.pop()}; there are {', '.join(RUNS)}")
    for name in names:
        start = time.monotonic()
        RUNS[name]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{name}: passed in {time.monotonic() - start:.0f} s; the process's peak so far is {peak} MB", flush=True)


if __name__ == "__main__":
    main()
