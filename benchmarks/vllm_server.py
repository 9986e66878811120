"""Starts `vllm serve` on this machine, and talks to it as any client would."""

import contextlib
import dataclasses
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx
import openai
import psutil

# Otherwise vLLM reports its use, and looks for its own address by way of a public one.
LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_PATIENCE_SECONDS = 900


@dataclasses.dataclass
class Server:
    model: str
    url: str

    def __post_init__(self) -> None:
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=_PATIENCE_SECONDS
        )

    def complete(self, prompt: list[int], count: int, **options: Any) -> Any:
        """Exactly `count` tokens, greedy unless the options say otherwise. They are the result's `token_ids`."""
        options = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, **options}
        answer = self.client.completions.create(model=self.model, prompt=prompt, max_tokens=count, extra_body=options)
        return answer.choices[0]

    def device_stats(self) -> list[dict[str, float]]:
        """For each rank."""
        answer = httpx.post(f"{self.url}/collective_rpc", json={"method": "device_stats"}, timeout=_PATIENCE_SECONDS)
        return answer.raise_for_status().json()["results"]

    def metric(self, name: str) -> float:
        lines = httpx.get(f"{self.url}/metrics", timeout=_PATIENCE_SECONDS).raise_for_status().text.splitlines()
        (value,) = [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
        return value

    def is_ready(self) -> bool:
        try:
            return httpx.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def serve(
    model: str | Path, *flags: str, environment: Path = Path(sys.prefix), variables: Mapping[str, str] = {}
) -> Iterator[Server]:
    """`environment` is the virtual environment whose vLLM runs."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(str(model), f"http://127.0.0.1:{port}")
    command = [environment / "bin/vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *flags]
    # The development mode opens /collective_rpc.
    variables = {**os.environ, **LOCAL_ONLY, "VLLM_SERVER_DEV_MODE": "1", **variables}
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen(command, env=variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"vLLM did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.5)
            yield server
            if process.poll() is not None:
                raise RuntimeError(f"vLLM has died:\n{Path(log.name).read_text()}")
        finally:
            _stop(process)


def _stop(process: psutil.Popen) -> None:
    family = [process, *process.children(recursive=True)] if process.poll() is None else []
    with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
        process.terminate()
        process.wait(30)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
