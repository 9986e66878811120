"""DistributedModelParallel on two ranks."""

import re

from tests import ROOT, ranks
from tests.integrations.torchrec import job


def run_cases(*patterns, **variables):
    results = ranks.run_ranks(2, "-m", job.__name__, *patterns, **variables)
    ranks.assert_passed(*results)
    return re.findall(r"^passed (\w+)", results[0].stdout, re.MULTILINE)


def test_sharded_models():
    assert run_cases(TORCH_TPU_DEFER_AND_FUSE=1) == [case.__name__ for case in job.CASES]


def test_the_dlrm_op_by_op():
    assert run_cases("a_dlrm*") == ["a_dlrm_matches_the_cpu"]


def test_the_example_learns_and_comes_to_reuse_its_programs():
    result = ranks.torchrun(2, ROOT / "examples" / "train_dlrm.py")
    ranks.assert_passed(result)
    losses, programs = zip(*re.findall(r"loss (\S+) +(\d+) new programs", result.stdout), strict=True)
    assert float(losses[0]) > 0.6 > 0.1 > float(losses[-1])
    assert sum(map(int, programs[-10:])) <= 2, "only a count of ids in a new bucket may still compile"
