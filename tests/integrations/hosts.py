"""Servers on two hosts: network namespaces that are joined to nothing but each other.

Run as a module on a host, this relays the connections of a socket that the test opened to a port of that host.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests import ROOT
from tests.ranks.hosts import FIRST_HOST, skip_without_namespaces

ADDRESSES = "192.0.2.1", "192.0.2.2"
PORT = 8000
_START_SECONDS = 900
# Workers that can share memory take each other for neighbours, and would not use the network.
_OWN_MEMORY = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs shared /dev/shm && exec "$@"', "sh"]


def wait_until(condition, seconds, failure):
    """`failure` gives the text for when time runs out."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure()
        time.sleep(0.2)


class Host:
    def __init__(self, address, log, within):
        self.address, self._log, self._processes, self._relay = address, log, [], None
        self._keeper = subprocess.Popen(
            [*within, "--net", "sh", "-c", "echo && exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._keeper.stdout.readline()
        self.pid = self._keeper.pid
        self.entry = ["nsenter", f"--target={self.pid}", "--user", "--net", "--preserve-credentials"]

    def ip(self, arguments):
        subprocess.run([*self.entry, "ip", *arguments.split()], check=True)

    def start(self, command, variables=None, **options):
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", **(variables or {})}
        with self._log.open("a") as log:
            options |= {"env": environment, "stdout": log, "stderr": log, "start_new_session": True}
            self._processes.append(subprocess.Popen([*self.entry, *_OWN_MEMORY, *command], **options))
        return self._processes[-1]

    def url(self):
        """Where the test reaches this host's PORT. A socket stays in the namespace that it was made in."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [sys.executable, "-m", __name__, str(listener.fileno())]
            self._relay = self.start(command, pass_fds=[listener.fileno()], cwd=ROOT)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def processes(self):
        """Those of its servers that still run."""
        sessions = {each.pid for each in self._processes if each is not self._relay}
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self, title):
        (process,) = [each for each in self.processes() if title in " ".join(each.cmdline())]
        process.kill()

    def cut_off(self):
        """No connection is closed, so the other host hears nothing."""
        self.ip("link set wire down")

    def has_failed(self):
        return any(each.poll() is not None for each in self._processes)

    def log(self):
        return self._log.read_text()

    def close(self):
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._keeper.communicate()


class Hosts(tuple):
    def logs(self):
        return "\n".join(f"--- {host.address}\n{host.log()}" for host in self)

    def wait_for(self, is_ready):
        wait_until(lambda: any(host.has_failed() for host in self) or is_ready(), _START_SECONDS, self.logs)
        assert is_ready(), self.logs()

    def wait_for_end(self, seconds):
        wait_until(lambda: not any(host.processes() for host in self), seconds, self.logs)


@contextlib.contextmanager
def two_hosts(folder):
    """Skips the test on a system without namespaces."""

    skip_without_namespaces()
    logs = Path(folder, "first.log"), Path(folder, "second.log")
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(contextlib.closing(Host(ADDRESSES[0], logs[0], FIRST_HOST)))
        second = stack.enter_context(contextlib.closing(Host(ADDRESSES[1], logs[1], [*first.entry, "unshare"])))
        first.ip(f"link add name wire type veth peer name wire netns {second.pid}")
        for host in (first, second):
            for setting in (f"address add {host.address}/24 dev wire", "link set wire up", "link set lo up"):
                host.ip(setting)
        yield Hosts([first, second])


async def _copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def _relay(from_client, to_client):
    with contextlib.suppress(OSError), contextlib.closing(to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", PORT)
        await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))


async def _main(descriptor):
    await (await asyncio.start_server(_relay, sock=socket.socket(fileno=descriptor))).serve_forever()


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1])))
