"""What the build needs to know about the installed packages, for CMake and for the wheel's metadata.

No package is imported: `import torch` would autoload any earlier Systolic, and `import libtpu` edits the environment.
"""

import importlib.machinery
import importlib.util
import os
import site
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

XXHASH_VERSION = "4.1.0"
# A shim that is built against a version's first release serves its later ones, and its builds for CPU and CUDA alike.
TORCH_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15")
DEFAULT_TORCH_VERSION = "2.13"
# All that a shim is compiled and linked against.
TORCH_FILES = ("include/", "version.py", "lib/libc10.so", "lib/libtorch_cpu.so", "lib/libtorch_python.so")


def package_directory(name: str) -> Path:
    """Finds a package by its top-level name."""
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"the package {name} is not installed for {sys.executable}")
    return Path(next(iter(spec.submodule_search_locations)))


def installed_torch() -> Path | None:
    """The user's torch. pip's isolated builds take it off `sys.path`, but still run in the user's interpreter."""
    is_virtual = sys.prefix != sys.base_prefix
    folders = [*sys.path, *([] if is_virtual else [site.getusersitepackages()]), *site.getsitepackages()]
    spec = importlib.machinery.PathFinder.find_spec("torch", folders)
    return Path(spec.origin).parent if spec and spec.origin else None


def named_torch_versions() -> list[str]:
    """Those that SYSTOLIC_TORCH_VERSIONS asks for, in the place of the installed one."""
    named = os.environ.get("SYSTOLIC_TORCH_VERSIONS", "").replace(",", " ").split()
    if named == ["all"]:
        return list(TORCH_VERSIONS)
    if not set(named) <= set(TORCH_VERSIONS):
        sys.exit(f"SYSTOLIC_TORCH_VERSIONS is {' '.join(named)!r}. Give 'all', or some of {', '.join(TORCH_VERSIONS)}")
    return list(dict.fromkeys(named))


def torch_directories(downloads: Path) -> list[Path]:
    """The packages to build a shim for."""
    named, installed = named_torch_versions(), installed_torch()
    if installed and not named:
        return [installed]
    return [download_torch(version, downloads) for version in named or [DEFAULT_TORCH_VERSION]]


def download(requirement: str, folder: Path | str, *options: str) -> bool:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(folder), *options]
    return not subprocess.run([*pip, requirement], stdout=sys.stderr, check=False).returncode


def download_torch(version: str, downloads: Path) -> Path:
    """Keeps TORCH_FILES of that version's wheel. They serve a build for any version of Python."""
    kept = downloads / version
    if not kept.exists():
        downloads.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=downloads) as folder:
            if not download(f"torch=={version}.0", folder):
                sys.exit(f"torch {version}.0 could not be downloaded. Install a torch first, to build for that one")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wanted = tuple(f"torch/{name}" for name in TORCH_FILES)
                wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(wanted)])
            Path(folder, "torch").rename(kept)
    return kept


def download_xxhash(folder: Path) -> Path:
    """Puts xxhash.h in the folder. Only the source distribution of xxHash's Python package has it."""
    if not download(f"xxhash=={XXHASH_VERSION}", folder, "--no-binary=xxhash"):
        sys.exit("xxhash.h is missing, and could not be downloaded. Install libxxhash-dev, or your system's equivalent")
    with tarfile.open(folder / f"xxhash-{XXHASH_VERSION}.tar.gz") as archive:
        header = archive.extractfile(f"xxhash-{XXHASH_VERSION}/deps/xxhash/xxhash.h")
        (folder / "xxhash.h").write_bytes(header.read())
    return folder


def dynamic_metadata(settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, list[str]]:
    """scikit-build-core's hook. Any bound on torch would let pip replace the user's, so only who has none gets one."""
    has_none = not named_torch_versions() and not installed_torch()
    return {"dependencies": [f"torch=={DEFAULT_TORCH_VERSION}.*" if has_none else "torch", *settings["dependencies"]]}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    """scikit-build-core's hook: a wheel built from the sdist may require another torch than the sdist names."""
    return {"dependencies": True}


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--download-xxhash", folder]:
            print(download_xxhash(Path(folder)))
        case ["--torch", folder]:
            print(*torch_directories(Path(folder)), sep=";")
        case [name]:
            print(package_directory(name))
