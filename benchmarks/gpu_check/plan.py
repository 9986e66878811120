"""The jobs of one run. This process imports neither PyTorch nor JAX, so that it can report whatever befalls them."""

import dataclasses
import importlib.util
import os
import shlex
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check.jobs import Job
from benchmarks.workloads import NAMES

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "build/gpu-kit"
# The packages that the kit stands in for.
KIT_PACKAGES = ("xla_plugins", "expecttest")

COMPILED, JAX, FUSED, EAGER, INDUCTOR, STRICT = "compiled", "jax.jit", "DeferAndFuse", "eager", "Inductor", "Strict"
REDUCED, REPLAYED = "reduce-overhead", "replayed"
# Those that the targets need come first, in case time runs out.
CONTENDERS = (JAX, EAGER, COMPILED, FUSED, REDUCED, REPLAYED, INDUCTOR, STRICT)
OURS = (COMPILED, FUSED, REDUCED, REPLAYED, STRICT)

# Text, an encoder with a decoder, vision and speech; with attention of several kinds, experts and convolutions.
_MODELS = ("llama", "resnet", "bert", "t5", "mixtral", "gpt2", "vit", "whisper")


@dataclasses.dataclass
class Plan:
    on_host: bool
    workloads: Sequence[str]
    build: Job
    facts: Job
    checks: list[Job]
    steps: dict[tuple[str, str], Job]
    """By workload and contender."""

    @property
    def jobs(self) -> list[Job]:
        return [self.build, self.facts, *self.checks, *self.steps.values()]


def make(folder: Path, cores: int, *, on_host: bool, workloads: Sequence[str] = NAMES, builds: bool = True) -> Plan:
    """The jobs keep their files in the folder."""
    _write_metadata(folder / "site")
    lacks = not all(map(importlib.util.find_spec, KIT_PACKAGES))
    paths = [ROOT / "python", folder / "site", os.environ.get("PYTHONPATH"), lacks and KIT]
    shared = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCH_TPU_PLATFORM": "off",
        "TORCH_TPU_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "2",
        "OMP_NUM_THREADS": "2",
    }
    if not on_host:
        # Tuning a product compiles dozens of kernels on all cores, and a workload's contenders have products in common.
        (folder / "tuned").mkdir()
        tuned = f"--xla_gpu_per_fusion_autotune_cache_dir={folder / 'tuned'}"
        shared["XLA_FLAGS"] = f"{tuned} {os.environ.get('XLA_FLAGS', '')}".strip()
    ours = shared | {"TORCH_TPU_PLATFORM": "host" if on_host else "cuda"}
    script = _build_script(cores) if builds else "ls python/systolic/_native"
    build = Job("build", ["sh", "-ec", script], folder / "build", shared, max(cores // 2, 2))

    def check(name: str, processes: int, *arguments: object) -> Job:
        return Job(name, _module(*arguments), folder / name.replace(" ", "-"), ours, processes, build)

    def step(workload: str, contender: str) -> Job:
        stem = folder / f"{workload}-{contender.replace('.', '-')}"
        command = _module("benchmarks.gpu_check.step", workload, contender, where, stem)
        # A GPU's compiler works on many threads, and with a job for each core the load would be thrice the cores.
        own = (ours, 1 if on_host else 2, build) if contender in OURS else (shared,)
        return Job(f"{workload}, {contender}", command, stem, *own)

    where, few = "host" if on_host else "gpu", max(cores // 5, 1)
    ops = ("--every", 80 if on_host else 12, "--dtypes", "f32,bf16", "--max-samples", 2, "--jobs", few)
    models = (*_MODELS[: 1 if on_host else None], "--checks", "eager,compiled", "--mode", "fuse", "--jobs", few)
    return Plan(
        on_host,
        workloads,
        build,
        Job("facts", _module("benchmarks.gpu_check.facts", where, folder / "facts.json"), folder / "facts", shared),
        [
            check("doctor", 1, "systolic", "doctor", "--full"),
            check("op tests", few, "tests.opinfo", *ops),
            check("model tests", few, "tests.zoo", *models),
        ],
        {(workload, contender): step(workload, contender) for contender in CONTENDERS for workload in workloads},
    )


def _module(*arguments: object) -> list[str]:
    return [sys.executable, "-m", *map(str, arguments)]


def _write_metadata(site: Path) -> None:
    """PyTorch finds the device by an entry point. pip would write it only with a recent scikit-build-core."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name, version = project["name"], project["version"]
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{key} = {target}" for key, target in entries.items()), sep="\n", file=file)


def _build_script(cores: int) -> str:
    """With what is installed, and nothing from a package index."""
    commands: list[list[object]] = []
    tree = ROOT / "build/extension"
    cache = tree / "CMakeCache.txt"
    if not cache.exists() or f"={sys.executable}\n" not in cache.read_text():
        tree = ROOT / "build/gpu-check-extension"
        # Another compiler's new warning must not cost the chance at a GPU.
        settings = ["--compile-no-warning-as-error", f"-DCMAKE_INSTALL_PREFIX={ROOT / 'python'}"]
        settings.append(f"-DCMAKE_INCLUDE_PATH={KIT / 'xxhash'}")
        commands.append(
            ["cmake", "-S", ROOT, "-B", tree, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}", *settings]
        )
    commands.append(["cmake", "--build", tree, "--parallel", cores, "--target", "install"])
    return "\n".join(shlex.join(map(str, command)) for command in commands)
