"""Keeps a sweep's results in a file, so that an interrupted sweep goes on where it stopped."""

import contextlib
import dataclasses
import hashlib
import json

from tests import ROOT
from tests.opinfo.report import Result


class Journal:
    """The first line identifies the build, the harness and the settings. Results from any other are discarded."""

    def __init__(self, path, settings, harness="tests/opinfo"):
        self._path = path
        header = _fingerprint(settings, harness)
        lines = path.read_text().splitlines() if path.exists() else []
        self.results = []
        for line in lines[1:] if lines[:1] == [header] else []:
            with contextlib.suppress(json.JSONDecodeError):  # a line cut short by a kill
                self.results.append(Result(**json.loads(line)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join([f"{header}\n", *map(_line, self.results)]))

    def append(self, result):
        with self._path.open("a") as file:
            file.write(_line(result))


def _line(result):
    return json.dumps(dataclasses.asdict(result)) + "\n"


def _fingerprint(settings, harness):
    digest = hashlib.sha256(repr(settings).encode())
    for folder in ["python/systolic", harness]:
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in {".py", ".so"}:
                digest.update(path.read_bytes())
    return json.dumps({"sweep": digest.hexdigest()})
