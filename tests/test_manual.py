"""The manual's links resolve, and its tutorial runs as it is printed."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from ablations.commands import train as train_command
from tests.commands import QUICK, ROOT, arms, call, train

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = ("ablations", "benchmarks", "conf", "kernels", "models", "sweeps", "tests")
FEW_RUNS = ("attn=less,mean", "seed=0")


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


def test_a_run_on_other_data_suggests_a_study_of_its_own_task(tmp_path, capsys):
    train(tmp_path, "data.split_seed=1", "pretrain.steps=0")
    assert re.search(r"-m sweep=abc .*data.split_seed=1", capsys.readouterr().out)
