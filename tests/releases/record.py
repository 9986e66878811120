"""Fills a release's folder. It runs with that release on the path, and so imports nothing of these tests."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

HERE = Path(__file__).resolve().parent
# These are for those who work on Systolic, or need a framework and a function of the reader's.
OTHER_PAGES = {"testing.md", "integrations.md"}


def record_samples(tree, folder):
    folder.mkdir(parents=True)
    for page in [tree / "README.md", *tree.glob("docs/*.md"), *tree.glob("skills/*/*.md")]:
        samples = re.findall(r"^```python\n.*?^```\n", page.read_text(), re.MULTILINE | re.DOTALL)
        if samples and page.name not in OTHER_PAGES:
            name = page.parent.name if page.name == "SKILL.md" else page.stem
            (folder / f"{name}.md").write_text("\n".join(samples))


def record_job(job, folder):
    folder.mkdir()
    cache = {"TORCH_TPU_CACHE_DIR": "cache"} if job == "cached" else {"TORCH_TPU_TIER2_COMPILATION_CACHE": "disabled"}
    environment = {**os.environ, **cache, "TORCH_TPU_PLATFORM": "host"}
    printed = subprocess.check_output([sys.executable, HERE / "jobs.py", job, "write"], cwd=folder, env=environment)
    (folder / "expected.json").write_bytes(printed.splitlines(keepends=True)[-1])
    for later in sorted(folder.glob("run/checkpoint-*"))[1:]:
        shutil.rmtree(later)


if __name__ == "__main__":
    tree = Path(sys.argv[1])
    release = HERE / tomllib.loads((tree / "pyproject.toml").read_text())["project"]["version"]
    record_samples(tree, release / "samples")
    for job in ("plain", "accelerate", "trainer", "cached", "exported"):
        record_job(job, release / job)
