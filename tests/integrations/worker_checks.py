"""Checks that run within each of vLLM's workers, where the programs have their real collectives."""

import gc
import os

import httpx

from systolic import _C
from systolic._offline import compile_report
from systolic._runtime import targets
from systolic.recording import Recording
from tests import ROOT
from tests.support import donors_in

FLAG = f"--worker-extension-cls={__name__}.Checks"
VARIABLES = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT}"}


class Checks:
    def fail_once_on_rank_0(self):
        def fail(_schedule):
            del self.runner.launch
            raise RuntimeError("This step was made to fail")

        if self.rank == 0:
            self.runner.launch = fail

    def donated_shares(self):
        """Compiles the programs that take the caches for an H100. Returns the share of them that each is donated."""
        caches, shares = self.runner.model.caches, []
        shape = "x".join(map(str, caches[0].shape)) + "x"
        # vLLM has hidden all that it made at the start from the collector.
        gc.unfreeze()
        gc.collect()
        for recorded in [each._native for each in gc.get_objects() if type(each) is Recording]:
            if f"<{shape}" in (text := recorded.stablehlo(_C.PRINT_FOR_TPU, "h100")):
                assert compile_report.for_text(text, targets.prepare("h100"), recorded.device_count()).fits
                shares.append(sum(donor.startswith(shape) for donor in donors_in(text)) / len(caches))
        return sorted(shares)


def call(server, method):
    """Returns each worker's result."""
    answer = httpx.post(f"{server.url}/collective_rpc", json={"method": method}, timeout=900)
    return answer.raise_for_status().json()["results"]
