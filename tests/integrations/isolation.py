"""A network namespace with loopback alone.

Whatever address it is given, PyTorch's store listens on every interface, and asks the name server for its peers' names.
"""

import functools
import shutil
import subprocess

_PREFIX = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def _is_possible():
    return shutil.which("unshare") and not subprocess.run([*_PREFIX, "true"], check=False).returncode


def isolated(command):
    """The command in such a namespace, or as it is on a system that allows none."""
    return [*_PREFIX, *command] if _is_possible() else command
