"""The command line. This process never imports torch, unless asked to do the work itself."""

import argparse
import functools
import os
from pathlib import Path

from tests.opinfo.journal import Journal
from tests.opinfo.report import Result, share
from tests.opinfo.supervisor import supervise

CHECKS = ("eager", "compiled", "lengths", "target")
# One of each family that must compile for a TPU. MMS is a wav2vec2, and its speech synthesis a vits.
FAMILIES = (
    "qwen3 deepseek_v3 gemma2 llama mistral gpt2 opt bloom falcon stablelm whisper wav2vec2 vits hubert dinov2 siglip "
    "clip swin convnext vit resnet detr bert albert electra roberta deberta-v2 t5 mt5"
)


def parse(arguments):
    parser = argparse.ArgumentParser("python -m tests.zoo", description="Compares Transformers' models with the CPU.")
    add = parser.add_argument
    add("names", nargs="*", help="types of model, or globs of them: bert 'qwen*' (default: all)")
    add("--checks", type=lambda text: text.split(","), default="eager", help="of eager,compiled,lengths; or target")
    add("--mode", choices=["strict", "fuse"], default="strict")
    add("--every", type=int, default=1, metavar="N", help="only every Nth architecture")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes; 0 works in this one, for a debugger")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="for one model, after which it counts as hung")
    add("--journal", type=Path, metavar="FILE", help="keep results here, and resume while the build is the same")
    add("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args(arguments)
    if not set(options.checks) <= set(CHECKS) or ("target" in options.checks and len(options.checks) > 1):
        parser.error("--checks takes some of eager,compiled,lengths, or target alone")
    if "target" in options.checks:
        os.environ.setdefault("TORCH_TPU_CHECK_TARGET", "v5e-1")
        options.names = options.names or FAMILIES.split()
    return options


def _work(*arguments):
    from tests.zoo.worker import work

    work(*arguments)


def main(arguments=None):
    options = parse(arguments)
    # Some configurations would fetch a backbone's.
    os.environ["HF_HUB_OFFLINE"] = "1"
    settings = [options.names, options.checks, options.mode, options.every]
    journal = Journal(options.journal, settings, "tests/zoo") if options.journal else None
    results = []

    def record(result, *, is_new=True):
        if not isinstance(result, Result):
            return
        results.append(result)
        for line in result.lines():
            print(line, flush=True)
        if journal and is_new:
            journal.append(result)

    for result in journal.results if journal else ():
        record(result, is_new=False)
    finished = {result.unit for result in results}
    if options.jobs:
        supervise(functools.partial(_work, options), options.jobs, options.timeout, finished, record)
    else:
        _work(options, 0, 1, finished, set(), record)

    for check in options.checks:
        own = [result for result in results if result.unit[1] == check]
        ran = [result for result in own if result.cases]
        matched = share(sum(result.passed for result in ran), len(ran)) if ran else "none"
        print(
            f"{check}: {matched} match, {sum(bool(result.notes) for result in ran)} with a note; "
            f"{len(own) - len(ran)} more could not be built, or traced, on the CPU either"
        )
    if not any(result.cases for result in results):
        print("Nothing was compared: no model ran on the CPU")
        return 1
    return int(any(result.failures for result in results))
