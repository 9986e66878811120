"""A server on several hosts: where each worker's device lies, and what happens when one is lost.

vLLM and SGLang notice that a process of their own host has died, and then fail every request. They do not notice
another host's, unless a collective happens to time out. So a worker that loses its peer ends itself.
"""

import logging
import os
import socket
import threading
import time

import torch.distributed as dist

from systolic import tpu
from systolic._runtime import slices, startup

_SILENCE_SECONDS = 20
_START_SECONDS = 600
_GREETING = b"systolic worker "
_LONGEST_GREETING = 256


def start_device(rank: int, world_size: int, local_rank: int, host_count: int) -> None:
    """The runtime takes its chip and its place in the slice from what torchrun would have set."""
    if world_size > 1:
        per_host = world_size // host_count
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(per_host)
        )
        if host_count > 1 and startup.platform().forms_slices:
            _describe_slice(rank // per_host, host_count, per_host)
    tpu.init()


def _describe_slice(host: int, host_count: int, per_host: int) -> None:
    if os.environ.get("TORCH_TPU_TOPOLOGY") and os.environ.get("TORCH_TPU_SLICEBUILDER_ADDRESSES"):
        return
    tpu.distributed.set_tpu_launch_env(nnodes=host_count, nproc_per_node=per_host)
    if (listed := slices.integer(os.environ, "NODE_RANK", host)) != host:
        raise ValueError(f"--node-rank is {host}, but this is host {listed} of TPU_WORKER_HOSTNAMES; give that number")


def watch_ranks(own_address: str, logger: logging.Logger) -> None:
    """Every rank of the default group calls this. Afterwards the loss of any one ends them all."""
    store, key = dist.distributed_c10d._get_default_store(), "systolic/first rank"
    if rank := dist.get_rank():
        host, port = store.get(key).decode().split()
        watch_first((host, int(port)), f"rank {rank}", logger)
    else:
        port_number = watch_others((own_address, 0), dist.get_world_size() - 1, logger)
        store.set(key, f"{own_address} {port_number}")


def watch_others(address: tuple[str, int], count: int, logger: logging.Logger) -> int:
    """Listens until so many have called `watch_first`. Returns the port at once."""
    listener = socket.create_server(address, family=family_of(address[0]))
    port: int = listener.getsockname()[1]

    def accept() -> None:
        with listener:
            for _ in range(count):
                _watch(*_next_worker(listener), logger)

    threading.Thread(target=accept, name="systolic listener", daemon=True).start()
    return port


def watch_first(address: tuple[str, int], own_name: str, logger: logging.Logger) -> None:
    """Waits until the first worker listens there."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            connection = socket.create_connection(address, _SILENCE_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"The first worker does not answer at {address[0]}:{address[1]}") from error
            time.sleep(0.5)
    connection.sendall(_GREETING + own_name.encode() + b"\n")
    _watch(connection, f"the first worker, at {address[0]}", logger)


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _next_worker(listener: socket.socket) -> tuple[socket.socket, str]:
    """Whatever else connects, such as a check of the port, is dropped."""
    while True:
        connection, (host, *_) = listener.accept()
        connection.settimeout(_SILENCE_SECONDS)
        try:
            with connection.makefile("rb") as stream:
                line = stream.readline(_LONGEST_GREETING)
        except OSError:
            line = b""
        if line.startswith(_GREETING):
            return connection, f"{line.removeprefix(_GREETING).decode(errors='replace').strip()}, at {host}"
        connection.close()


def _watch(connection: socket.socket, peer: str, logger: logging.Logger) -> None:
    # The kernel sends and answers the probes, so a worker that is only busy is never taken for lost.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {
        socket.TCP_KEEPIDLE: 1,
        socket.TCP_KEEPINTVL: 1,
        socket.TCP_KEEPCNT: _SILENCE_SECONDS,
    }.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.settimeout(None)

    def wait() -> None:
        try:
            connection.recv(1)
            cause = "it has ended"
        except OSError as error:
            cause = str(error)
        logger.error("Lost %s: %s. This worker ends, so that its requests fail.", peer, cause)
        # The main thread may be within a collective, where an exception would not reach it.
        os._exit(1)

    threading.Thread(target=wait, name="systolic watcher", daemon=True).start()
