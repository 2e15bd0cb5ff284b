"""`report.html`: one page that needs no other file, no script and no network."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from ablations.reports import wording
from ablations.reports.analysis import Analysis
from ablations.reports.findings import distinct, grouped
from ablations.reports.formats import TEXT_COLUMNS
from ablations.reports.gallery import MAX_DETAILED, Illustrations
from ablations.reports.ladders import ladder_tables
from ablations.reports.tables import tabulate
from ablations.reports.tuning import tuning_tables
from ablations.studies.statistics import estimate

# Names hold no control characters, so two of them can mark where one starts and ends.
MARK = "\x02{}\x03".format


def emphasised(sentence: str) -> Markup:
    return escape(sentence).replace("\x02", Markup("<em>")).replace("\x03", Markup("</em>"))


def render_page(analysis: Analysis, pictures: Illustrations) -> str:
    findings = analysis.findings
    headlines = [] if analysis.ladders else [wording.headline(finding, MARK) for finding in findings]
    openings = analysis.openings(MARK)
    environments = grouped(
        fact for one in findings for run in one.finished for fact in run.environment.items()
    )
    runs = {run.folder: run for finding in findings for arm in finding.arms for run in arm.runs.values()}
    templates = Environment(
        loader=PackageLoader("ablations.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html.jinja").render(
        study=analysis.study,
        ladders=analysis.ladders,
        openings=list(map(emphasised, openings or headlines)),
        headlines=list(map(emphasised, analysis.remarks(MARK) + headlines if openings else [])),
        findings=findings,
        pictures=pictures,
        max_detailed=MAX_DETAILED,
        runs=list(runs.values()),
        verification=analysis.verification,
        cautions=analysis.cautions,
        environments={name: distinct(texts) for name, texts in environments.items()},
        wording=wording,
        ladder_tables=ladder_tables,
        tuning_tables=tuning_tables(findings),
        tabulate=tabulate,
        estimate=estimate,
        text_columns=TEXT_COLUMNS,
    )
