"""The files that `arms report` writes."""

import base64
import csv
import html
import io
import json
import os
import re
import shutil
import sys
from dataclasses import replace
from functools import cache, partial
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from ablations.console import console
from ablations.errors import InputError
from ablations.reports import figures, write_report
from ablations.store.curves import Point, write_curves
from tests.reports.made_up import METRIC, SCORES, edit, make_study, run_of

FILES = {"figures", "study.json", "report.html", "report.json", "table.csv", "table.md", "table.tex"}
FILES |= {"paper.csv", "paper.md", "paper.tex"}
AWKWARD = ["<script>a&b</script>", r"_$\frac$ 50% #1 {~^}", "=SUM(A1)|*x*", "[/red]:smile:漢字"]


def read(study, name):
    return (study.folder / name).read_text(encoding="utf-8")


def plots(study):
    """Each plot's SVG, by its title."""
    found = re.findall(
        r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', read(study, "report.html")
    )
    return {title: base64.b64decode(source).decode() for title, source in found}


@pytest.fixture
def svg_only(monkeypatch):
    """Draw the plots whose title has these words, and only as the page needs them."""

    def plot(drawing, words):
        image = io.BytesIO()
        if words in drawing.title:
            with figures.our_style():
                figures.build(drawing.draw, *drawing.arguments, **drawing.layout).savefig(image, format="svg")
        return figures.Plot(image.getvalue(), b"", b"")

    def only(words):
        monkeypatch.setattr(figures.Drawing, "plot", property(cache(partial(plot, words=words))))

    return only


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    study = make_study(
        tmp_path_factory.mktemp("reported"), steps=200, checks=[("Leakage", "passed", "No overlap.")]
    )
    for seed in range(5):
        edit(study, "additive", seed, costs={"flops": 2.5e9, "tile_density": 0.25})
    (run_of(study, "full", 0) / "prediction.png").unlink()
    write_report(study)
    return study


def test_the_json_holds_each_comparison(reported):
    assert {path.name for path in reported.folder.iterdir()} == FILES
    report = json.loads(read(reported, "report.json"))
    full, additive = report["comparisons"]
    expected = {"group": "", "arm": "full", "baseline": "less", "metric": METRIC, "n": 5, "verdict": "better"}
    assert expected.items() <= full.items()
    assert full["low"] < full["mean"] == pytest.approx(0.0448)
    assert full["mean"] < full["high"]
    assert (additive["verdict"], additive["seeds_for_margin"]) == ("inconclusive", 26)
    assert "test/unseen/miou" in {each["metric"] for each in report["exploratory"]}
    assert not any("verdict" in each for each in report["exploratory"])


def test_the_page_opens_with_the_verdict_and_stands_alone(reported):
    page = read(reported, "report.html")
    parts = [
        "<em>full</em> is better than <em>less</em>",
        "Differences from",
        "logistic regression",
        "Learning curves",
        "Quality against cost",
        "Scores by band set",
        "Predictions beside the truth",
        "exploratory</span>",
        "No overlap.",
        "python train.py -m sweep=abc",
    ]
    assert re.search(".*".join(map(re.escape, parts)), page, re.DOTALL)
    assert set(re.findall(r'(?:src|href)="(\w*)', page)) == {"data"}
    assert re.findall(r'alt="(\w+, seed \d)"', page) == ["less, seed 1", "full, seed 1", "additive, seed 1"]


def test_an_arm_keeps_its_colour(reported):
    swatches = set(re.findall(r'background: (#\w+)"></span>(\w+)', read(reported, "report.html")))
    assert len(swatches) == len(dict(swatches)) == 3
    (colour,) = (colour for colour, label in swatches if label == "full")
    assert len(plots(reported)) == 10
    assert all(colour in plot for plot in plots(reported).values())


def test_the_tables_agree(reported):
    rows = {row["arm"]: row for row in csv.DictReader(read(reported, "table.csv").splitlines())}
    assert list(rows) == [*SCORES, "logistic regression", "nearest label"]
    assert (
        float(rows["additive"]["low"])
        == json.loads(read(reported, "report.json"))["comparisons"][1]["low"]
        < 0
    )
    assert (rows["additive"]["flops"], rows["additive"]["tile_density"]) == ("2500000000.0", "0.25")
    assert "| inconclusive |  | 2.50 G | 25% |" in read(reported, "table.md")
    assert r"additive & 5/5 & 0.432 $\pm$ 0.010 & +0.009 {[}$-$0.015, +0.033{]}" in read(
        reported, "table.tex"
    )


@pytest.mark.plots
def test_awkward_names_are_drawn_in_every_format():
    plot = figures.render(lambda axes: figures.add_legend(axes, [(axes.plot(0)[0], one) for one in AWKWARD]))
    assert (plot.pdf[:4], plot.png[:4]) == (b"%PDF", b"\x89PNG")


def test_names_stay_text_everywhere(tmp_path, capsys, svg_only):
    svg_only("")
    study = make_study(tmp_path, dict.fromkeys(AWKWARD, SCORES["less"]), groups=("@<i>",), steps=1)
    edit(study, AWKWARD[1], 0, status="failed", cause="<img src=x>\x1b[2J\n\\end{table}")
    write_report(study)
    printed, page = capsys.readouterr().out, read(study, "report.html")
    markdown = MarkdownIt("commonmark").enable("table").render(read(study, "table.md"))
    legend = "".join(ElementTree.fromstring(plots(study)["Scores by band set"]).itertext())
    for name in AWKWARD:
        assert name in printed
        assert name in legend
        assert html.escape(name) in page
        assert f">{html.escape(name)}</td>" in markdown
    for text in (printed, page, markdown):
        assert "\x1b" not in text
    assert not re.search("<script|<i>|<img src=x", page + markdown)
    rows = list(csv.reader(read(study, "table.csv").splitlines()))
    assert rows[3][:2] == ["'@<i>", "'=SUM(A1)|*x*"]
    latex = read(study, "table.tex")
    assert r"\_\$\textbackslash{}frac\$ 50\% \#1 \{\textasciitilde{}\textasciicircum{}\} &" in latex
    assert latex.count(r"\end{table}") == 1


@pytest.mark.parametrize(
    ("scores", "started", "sentence"),
    [
        ({"less": [0.4, 0.5, 0.6]}, True, "less is the only arm"),
        ({"less": [0.4], "full": [0.5]}, True, "too few seeds to compare full with less"),
        ({"less": [0.0] * 3, "full": [0.0] * 3}, True, "full is equivalent to less"),
        (SCORES, False, "no run has finished"),
    ],
)
def test_a_thin_study_still_gets_its_report(tmp_path, capsys, scores, started, sentence):
    study = make_study(tmp_path, scores)
    if not started:
        shutil.rmtree(tmp_path / "runs")
    write_report(study)
    assert sentence in " ".join(capsys.readouterr().out.split())
    assert {path.name for path in study.folder.iterdir()} == FILES


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"metric": "test/miou"}, "holds the plan's metric 'test/miou'. Name one of: test/id/miou"),
        ({"baseline": "les"}, "baseline 'les' is not among the arms. Name one of: less, full, additive"),
    ],
)
def test_a_plan_that_the_runs_cannot_answer_is_an_error_after_the_files_are_written(tmp_path, plan, message):
    study = make_study(tmp_path, **plan)
    with pytest.raises(InputError, match=message):
        write_report(study)
    assert message in html.unescape(read(study, "report.html"))


def test_the_files_are_written_when_the_reader_of_the_output_has_left(tmp_path, monkeypatch):
    study, (reader, writer) = make_study(tmp_path), os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(console, "quiet", False)  # the broken pipe silences it
        write_report(study)
    assert {path.name for path in study.folder.iterdir()} == FILES


def test_a_video_study_shows_its_own_curves_and_scores(tmp_path, svg_only):
    svg_only("validation")
    study = make_study(tmp_path, {"window": [0] * 3, "ltm": [0] * 3}, metric="test/revisit/psnr", margin=0.1)
    for run in study.runs:
        psnr = 20 + run.seed + (3 + run.seed / 10) * (run.label == "ltm")
        edit(study, run.label, run.seed, metrics={"test/revisit/psnr": psnr, "test/first_visit/psnr": 18})
        names = ("train/loss", "val/loss", "val/revisit/psnr")
        write_curves(study.folder_of(run), [Point("finetune", 1, name, 1.0) for name in names])
    write_report(study)
    assert r"+3.10 \[+2.85, +3.35\] | better" in read(study, "table.md")
    curves = ["Fine-tuning: training loss", "Fine-tuning: validation PSNR"]
    assert list(plots(study)) == ["Paired differences", *curves, "Scores by kind of frame"]


def test_each_plot_is_also_a_pdf_and_a_png(reported):
    files = sorted((reported.folder / "figures").iterdir())
    assert len(files) == 2 * len(plots(reported)) and "quality-against-parameters.pdf" in [
        file.name for file in files
    ]
    assert [file.read_bytes()[:4] for file in files] == [b"%PDF", b"\x89PNG"] * len(plots(reported))


@pytest.mark.parametrize(("values", "title"), [("ab", "Overview"), ("124", "Quality against data.size")])
def test_a_study_of_several_groups_opens_with_one_plot_and_names_its_key(tmp_path, svg_only, values, title):
    svg_only(title)
    study = make_study(tmp_path, groups=list(values))
    write_report(replace(study, groups={value: {"data.size": value} for value in values}))
    first, picture = next(iter(plots(study).items()))
    assert first == title and all(f">{label}<" in picture for label in SCORES)
    assert (">± 1 s.d.<" in picture) == ("against" in title)
    assert f'<h2 class="group">data.size={values[0]}</h2>' in read(study, "report.html")
