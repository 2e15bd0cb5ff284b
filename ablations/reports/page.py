"""`report.html`: one page that needs no other file, no script and no network."""

import base64
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from jinja2 import Environment, PackageLoader, StrictUndefined

from ablations.console import counted, listing, printable
from ablations.grouping import distinct, grouped
from ablations.reports import verdicts, wording
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding
from ablations.reports.formats import TEXT_COLUMNS
from ablations.reports.gallery import MAX_DETAILED, Gallery
from ablations.store.result import Result
from ablations.studies.statistics import estimate

MAX_PREDICTIONS = 12  # arms
TEMPLATES = Environment(
    loader=PackageLoader("ablations.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def environment_of(result: Result) -> list[tuple[str, str]]:
    provenance, operator = result.provenance, result.fingerprints.operator
    edits = " with uncommitted changes" if provenance.git.diff else ""
    hardware = (f"{v}" if key == "device" else f"{key}: {v}" for key, v in provenance.hardware.items())
    backends = {name for stage in result.stages for name in stage.attention_backends}
    described = {
        "Hardware": ", ".join(hardware),
        "Kernel back end": result.backend,
        "Attention back end": ", ".join(sorted(backends)),
        "Custom operator": operator and f"{result.arm} {operator}",
        "Commit": provenance.git.commit and provenance.git.commit[:12] + edits,
        "Versions": ", ".join(map(" ".join, provenance.versions.items())),
    }
    return [(name, printable(text)) for name, text in described.items() if text]


def predictions(finding: Finding) -> Iterator[tuple[str, str]]:
    """Each arm's title and PNG, at the lowest seed that most arms have, so nobody picks the prettiest."""
    arms = finding.arms[:MAX_PREDICTIONS]
    paths = {(a.label, seed): run.folder / "prediction.png" for a in arms for seed, run in a.finished.items()}
    pictured = [key for key, path in paths.items() if path.is_file()]
    counts = Counter(seed for _, seed in pictured)
    for label, seeds in grouped(pictured).items():
        seed = max(seeds, key=counts.__getitem__)
        with suppress(OSError):
            yield f"{label}, seed {seed}", base64.b64encode(paths[label, seed].read_bytes()).decode()


def render_page(analysis: Analysis, gallery: Gallery) -> str:
    findings = analysis.findings
    facts = distinct(fact for one in findings for run in one.finished for fact in environment_of(run.result))
    return TEMPLATES.get_template("page.html.jinja").render(
        vars(analysis),
        gallery=gallery,
        runs={run.folder: run for one in findings for arm in one.arms for run in arm.runs.values()}.values(),
        searches=[plot for finding in findings for plot in gallery.sections[finding.heading, "search"]],
        environments=grouped(facts),
        max_detailed=MAX_DETAILED,
        text_columns=TEXT_COLUMNS,
        verdicts=verdicts,
        wording=wording,
        counted=counted,
        listing=listing,
        estimate=estimate,
        predictions=predictions,
    )
