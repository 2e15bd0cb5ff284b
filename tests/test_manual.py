"""The manual's links resolve, its guides keep their form, and its examples run as they are printed."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

import ablations
from ablations.commands import train as train_command
from tests.commands import QUICK, ROOT, arms, call, train

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = ("ablations", "benchmarks", "conf", "kernels", "models", "sweeps", "tests")
FEW_RUNS = ("attn=less,mean", "seed=0")
GUIDE_LIST = (DOCS / "README.md").read_text().partition("## Guides")[2].partition("## Reference")[0]
GUIDES = [DOCS / name for name in re.findall(r"\(([\w-]+\.md)\)", GUIDE_LIST)]
MAX_WORDS = 12_000
PADDED_MODEL = """
import torch
import torch.nn.functional as F
from torch import nn


class Bigram(nn.Embedding):
    def __init__(self):
        super().__init__(20, 20)


def model():
    return Bigram()


def data(split):
    generator = torch.Generator().manual_seed(len(split))
    return [torch.randint(20, (12 + index % 9,), generator=generator) for index in range(64)]
"""


def as_html(page):
    return MarkdownIt("commonmark").enable("table").render(page.read_text())


def links(page):
    targets = re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]+)"', as_html(page))
    return [target for target in targets if not target.startswith("https://")]


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"<h\d>(.*?)</h\d>", as_html(page))
    return {re.sub(r"<.*?>|&\w+;|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.is_file() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_anchors_and_images_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_the_index_lists_every_page():
    assert {page.name for page in DOCS.glob("*.md")} == {"README.md", *links(DOCS / "README.md")}


def test_the_readme_and_the_guides_stay_short():
    assert GUIDES and sum(len(page.read_text().split()) for page in [ROOT / "README.md", *GUIDES]) < MAX_WORDS


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_guide_opens_with_a_command_and_its_output(page):
    opening, block, _ = page.read_text().split("```", 2)
    language, command, *rest = block.splitlines()
    assert len(opening.split()) < 40 and language == "console" and command.startswith("$ ")
    assert any(not line.startswith("$ ") for line in rest)


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "pyproject.toml", ROOT / "Makefile"]
    for folder in SOURCE_FOLDERS:
        files += [path for kind in ("py", "yaml", "jinja") for path in (ROOT / folder).rglob(f"*.{kind}")]
    named = {link for file in files for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())}
    assert named and [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_citation_has_the_version_of_the_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == project["version"]


def run_in_small(line):
    match shlex.split(line):
        case ["source", ".venv/bin/activate"]:
            pass
        case ["make", "demo"]:
            recipe = re.search(
                r"^demo:.*\n\t\$\(BIN\)/python train.py (.*)", (ROOT / "Makefile").read_text(), re.M
            )
            call(train_command.main, *recipe[1].split(), *QUICK)
        case ["python", "train.py", *arguments]:
            call(train_command.main, *arguments, *QUICK, *FEW_RUNS)
        case ["arms", "check", *arguments]:
            arms("check", *arguments, *QUICK, *FEW_RUNS)
        case ["arms", *arguments]:
            arms(*arguments)
        case _:
            pytest.fail(f"This test cannot run: {line}")


def test_the_tutorial_runs_as_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, said = (DOCS / "tutorial.md").read_text(), {}
    for line in re.findall(r"^\$ (.*)", page, re.M):
        run_in_small(line)
        said[line] = " ".join(capsys.readouterr().out.split())

    assert re.search(r"Compare arms: .* -m sweep=infill\b", said["make demo"])
    for check in re.findall(r"^(?:Settings|Batches|Leakage) +passed.*", page, re.M):
        assert " ".join(check.split()) in said["arms check sweep=infill"]
    assert "infill: 2 finished" in said["arms status runs"]
    (table,) = Path("runs/studies").glob("*/paper.md")
    header, _, baseline, *_ = table.read_text().splitlines()
    assert header in page and baseline.startswith("| LESS (ours) |")


def test_the_guides_collate_and_loss_train_a_padded_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (DOCS / "own-model.md").read_text().partition("## Padding")[2]
    collate, loss, *_ = re.findall(r"```python\n(.*?)```", section, re.S)
    Path("padded_bigram.py").write_text(PADDED_MODEL + collate + loss)
    assert ablations.train("task=own", "own.module=padded_bigram", *QUICK).metrics["test/loss"] > 0


def test_a_run_on_other_data_suggests_a_study_of_its_own_task(tmp_path, capsys):
    train(tmp_path, "data.split_seed=1", "pretrain.steps=0")
    assert re.search(r"-m sweep=abc .*data.split_seed=1", capsys.readouterr().out)
