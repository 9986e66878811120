"""Jobs on two hosts: network namespaces that are joined to nothing but each other."""

import shutil
import subprocess
import sys

import pytest

from tests import ROOT
from tests.ranks import run_together

FIRST_HOST = ["unshare", "--user", "--map-root-user", "--net"]


def skip_without_namespaces():
    probe = [*FIRST_HOST, "ip", "link", "add", "name", "left", "type", "veth", "peer", "name", "right"]
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))) or subprocess.run(probe, check=False).returncode:
        pytest.skip("network namespaces cannot be made here")


def on_two_hosts(each, module, *arguments, **variables):
    """Runs the module under torchrun, with so many ranks on each. Skips the test on a system without namespaces."""
    skip_without_namespaces()
    command = [*FIRST_HOST, ROOT / "tests/ranks/two_hosts.sh", each, module, *arguments]
    return run_together([(command, {"PYTHON": sys.executable, **variables})])[0]


def cut_off_this_host():
    """Only the namespaces of two_hosts.sh have this link. No connection is closed, so the peers hear nothing."""
    subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
