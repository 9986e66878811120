"""The documentation's Python samples run, its links lead somewhere, and what it names exists."""

import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import systolic
from tests import ROOT
from tests.ranks import LOOPBACK_ONLY, free_port
from tests.support import run_python
from tests.torchtpu.names import NOT_IN_THIS_TORCH

PAGES = sorted(
    str(each.relative_to(ROOT)) for glob in ("*.md", "docs/*.md", "skills/*/*.md") for each in ROOT.glob(glob)
)
MANUAL = "\n".join((ROOT / page).read_text() for page in PAGES)
# The folders against which the pages name files.
# The package is not in the checkout when a wheel is tested.
PACKAGE = Path(systolic.__file__).parent
BASES = (".", "src", PACKAGE)
# These belong to other projects, and neither our code nor our tests name them.
FOREIGN_VARIABLES = {"CUDNN_ATTENTION", "PT_XLA_DEBUG", "TORCHDYNAMO_DISABLE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"}


def samples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def table(page, heading):
    """The rows of the first table after the heading. Each cell is a list of the names that it quotes."""
    section = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    rows = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    return [[re.findall(r"`([\w.]+)(?:\(\))?`", cell) for cell in row.split("|")[1:-1]] for row in rows]


def first_column(page, heading):
    """Without prefixes and suffixes, such as `max_`."""
    return {name for row in table(page, heading) for name in row[0] if name == name.strip("_")}


def sources(*folders):
    files = (each for folder in folders for each in (ROOT / folder).rglob("*") if each != Path(__file__))
    return "\n".join(each.read_text() for each in files if each.suffix in (".py", ".c", ".h", ".cpp", ".sh"))


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        return False
    return True


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


# The frameworks' samples need environments of their own.
@pytest.mark.parametrize("page", [each for each in PAGES if samples(each) and "integrations" not in each])
@pytest.mark.slow
def test_samples_run_in_order(page, tmp_path):
    script = tmp_path / "train.py"
    # The opening shares the first line, since the tutorial's output has the numbers of lines.
    opening = f"import os, sys; os.chdir({str(tmp_path)!r}); sys.path.append({str(ROOT)!r}); "
    script.write_text(opening + "\n".join(samples(page)))
    is_distributed = "init_process_group" in script.read_text()
    result = run_python(
        script, {"RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free_port(), **LOOPBACK_ONLY} if is_distributed else {}
    )
    if page == "docs/tutorial.md":
        assert result.stdout.replace(f"{tmp_path}/", "") == "".join(samples(page, "text"))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", (ROOT / page).read_text()):
            target = (ROOT / page).parent / (name or Path(page).name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page}: {name}#{anchor}")
    assert broken == []


def test_dotted_names_exist():
    names = set(re.findall(r"(?<![\w/.-])(?:torch|systolic)(?:\.\w+)+", MANUAL))
    # An integration can be imported only beside its framework.
    importable = {name for name in names if not name.startswith("systolic.integrations.")}
    newer = {name for name in names if any(each.startswith(name) for each in NOT_IN_THIS_TORCH)}
    if torch.__version__ < "2.12":
        newer.add("torch.accelerator.Graph")
    assert [name for name in importable - newer if not exists(name)] == []
    assert [name for name in names - importable if not importlib.util.find_spec(name)] == []


@pytest.mark.parametrize(
    ("page", "heading", "owner"),
    [
        ("docs/api.md", "`torch.tpu`", "torch.tpu"),
        ("docs/api.md", "The names of `torch.cuda`", "torch.tpu"),
        ("docs/kernels.md", "`torch.tpu.ops`", "torch.tpu.ops"),
    ],
)
def test_the_names_in_a_table_exist(page, heading, owner):
    names = first_column(page, heading)
    assert names
    assert [name for name in names if not exists(f"{owner}.{name}")] == []


def test_torchtpus_private_names_exist():
    rows = table("docs/migrating.md", "From TorchTPU")
    names = [f"torch_tpu.{module}.{name}" for [module], attributes in rows for name in attributes]
    assert names
    assert [name for name in names if not exists(name)] == []


def test_the_keys_of_stats_and_the_fields_of_a_report_are_the_documented_ones():
    assert first_column("docs/api.md", "`stats()`") == set(torch.tpu.stats())
    report = torch.tpu.offline.Report("h100", "", 0, 0, 0, 0)
    assert [name for name in first_column("docs/offline.md", "Any function") if not hasattr(report, name)] == []


def test_variables_exist_and_ours_are_all_documented():
    documented = set(re.findall(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b", MANUAL))
    ours = set(re.findall(r"\bTORCH_TPU_\w*[A-Z]\b", sources(PACKAGE, "src")))
    assert {name for name in documented if name.startswith("TORCH_TPU_")} == ours
    known = set(re.findall(r"\w+", sources(PACKAGE, "src", "cmake", "tests", "benchmarks")))
    assert documented - known - FOREIGN_VARIABLES == set()


def test_make_targets_exist():
    makefile = (ROOT / "Makefile").read_text()
    targets = set(" ".join(re.findall(r"^(?:\.PHONY:|SWEEPS :=) (.*)", makefile, re.MULTILINE)).split())
    targets |= {f"integration-{each.parent.name}" for each in ROOT.glob("tests/integrations/*/requirements.txt")}
    commands = re.findall(r"(?:^|`)make((?: [a-z][\w-]*)+)(?=`| +#| [A-Z]+=|$)", MANUAL, re.MULTILINE)
    assert commands
    assert set(" ".join(commands).split()) - targets == set()


def test_files_exist():
    named = set(re.findall(r"[` ]((?:[\w.]+/)+[\w-]+\.(?:py|c|h|cpp|def|txt))\b", MANUAL))
    named |= {f"examples/{name}" for name in first_column("docs/integrations.md", "Examples")}
    assert [name for name in named if not any((ROOT / base / name).exists() for base in BASES)] == []
