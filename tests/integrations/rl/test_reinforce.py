"""The example in which one policy generates and is trained, in turn."""

import re

from tests import ROOT
from tests.ranks import QUICK_COMPILES
from tests.support import run_python


def test_the_reward_rises_and_only_the_first_round_compiles():
    """It outlasts the 32 steps after which a padded size would earn a new program."""
    output = run_python(ROOT / "examples" / "reinforce.py", QUICK_COMPILES, args=["--layers", 1]).stdout
    rewards, programs = zip(*re.findall(r"reward (\S+) .* (\d+) new programs", output), strict=True)
    assert float(rewards[0]) < 0.2
    assert float(rewards[-1]) > 0.8
    assert programs[0] != "0"
    assert programs[1:] == ("0",) * 39
