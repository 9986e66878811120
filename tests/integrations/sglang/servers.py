"""Starts `sglang serve` on this machine, and talks to it as any client would."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai

_PATIENCE_SECONDS = 900


class Server:
    def __init__(self, url):
        self.http = httpx.Client(base_url=url, timeout=_PATIENCE_SECONDS, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=self.http)

    def generate(self, prompts, count, sampling=None, **fields):
        """Replies of exactly `count` tokens. `sampling` has a dict for each prompt; without it they are greedy."""
        plain = {"temperature": 0, "ignore_eos": True, "max_new_tokens": count}
        options = [plain | each for each in sampling or [{}] * len(prompts)]
        reply = self.http.post("/generate", json={"input_ids": prompts, "sampling_params": options, **fields})
        assert reply.is_success, reply.text
        return reply.json()

    def tokens(self, prompts, count, sampling=None):
        return [reply["output_ids"] for reply in self.generate(prompts, count, sampling)]

    def device_stats(self):
        """Those of rank 0."""
        return self.http.get("/server_info").raise_for_status().json()["internal_states"][0]["tpu"]

    def assert_warm(self):
        now = self.device_stats()
        assert now["programs"] == self.warm["programs"], f"from {self.warm} to {now}"
        assert now["fallbacks"] == 0

    def is_listening(self):
        try:
            return self.http.get("/model_info").is_success
        except httpx.TransportError:
            return False


@contextlib.contextmanager
def serve(model, *flags, variables=None):
    """Fails at the end if anything has needed a program that the plugin's warm-up did not compile."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}")
    # The request with which SGLang warms itself up would hide a late compile.
    command = [
        Path(sys.prefix, "bin/sglang"),
        "serve",
        model,
        "--host=127.0.0.1",
        f"--port={port}",
        "--skip-server-warmup",
        "--log-level=warning",
    ]
    with tempfile.TemporaryDirectory() as scratch, tempfile.NamedTemporaryFile() as log, server.http:
        environment = {**os.environ, "TMPDIR": scratch, **(variables or {})}
        process = subprocess.Popen([*command, *flags], env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not server.is_listening():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SGLang did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.5)
            server.warm = server.device_stats()
            yield server
            assert server.is_listening(), f"SGLang has died:\n{Path(log.name).read_text()}"
            server.assert_warm()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
