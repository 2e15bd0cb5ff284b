"""A study's answer in W&B: one run with the verdicts, the paired differences and the references."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.launchers.queue import read_submissions
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding, analyse
from ablations.reports.formats import to_markdown
from ablations.reports.gallery import illustrate_study
from ablations.reports.tables import rows_of, tabulate
from ablations.reports.wording import headline
from ablations.runs.wandb_run import WandbRun, by_step, final_values, study_tags
from ablations.store.curves import read_curves
from ablations.store.state import read_state
from ablations.store.study import Study
from ablations.studies.statistics import estimate
from ablations.training.signals import StopFlag

COLUMNS = ["group", "arm", "seeds", "score", "difference", "low", "high", "verdict"]


class Verdict:
    def __init__(self, study: Study) -> None:
        self.study, self.analysis = study, Analysis(study, analyse(study))
        self.rows = [row for finding in self.analysis.findings for row in logged_rows(finding)]
        # An offline run cannot be changed, so a new answer is a new run.
        self.id = fingerprint([study.folder.name, self.rows])

    @property
    def is_logged(self) -> bool:
        return any(self.study.folder.glob(f"wandb/{self.id}.*-complete"))

    @cached_property
    def figures(self) -> dict[str, list[str]]:
        """Each group's paired differences and scores against its settings, by their names in `figures/`."""
        pictures = illustrate_study(self.analysis)
        names = {picture: name for name, picture in pictures.by_file_name().items()}
        return {
            group: [names[picture] for picture in [gallery.differences, *gallery.factors] if picture]
            for group, gallery in pictures.galleries.items()
        }

    def markdown(self, finding: Finding) -> str:
        openings = [*self.analysis.openings(), headline(finding)]
        return to_markdown(openings, [tabulate(finding)], self.analysis.cautions)

    def log(self) -> None:
        study, headlines = self.study, " ".join(map(headline, self.analysis.findings))
        settings = study.wandb | {"notes": " ".join(filter(None, [headlines, study.wandb.get("notes")]))}
        config = {"study": f"{study.folder.name}-verdict", "label": "verdict", "command": study.command}
        run = WandbRun(study.folder, settings, self.id, f"{study.name}: verdict", config, StopFlag())
        run.open()
        if run.remote is not None:
            import wandb

            with run.tolerantly():
                values: dict[str, Any] = {"verdicts": wandb.Table(list[Any](COLUMNS), self.rows)}
                for name in (name for names in self.figures.values() for name in names):
                    values[f"figures/{name}"] = wandb.Image(str(study.folder / f"figures/{name}.png"))
                run.remote.log(values | {"verdict": headlines})
        run.close(finished=True)


def logged_rows(finding: Finding) -> Iterator[list[Any]]:
    for row in rows_of(finding):
        group, score, change = finding.question.group, estimate(row.scores), row.difference
        yield [group, row.name, score.n, score.mean, change.mean, change.low, change.high, row.role]


def log_study(study: Study) -> None:
    """Send W&B what no job of the study has: the verdict, and the runs that another study's jobs trained."""
    if study.wandb.get("mode", "disabled") == "disabled":
        return
    submitted = read_submissions(study.folder)
    for planned in (run for run in study.runs if submitted.jobs.get(run.folder_name) in submitted.owners):
        if (result := read_state(study.folder_of(planned)).result) and result.status == "finished":
            run = WandbRun.of(result.folder, study.wandb, result, study_tags(study, planned), StopFlag())
            run.open()
            with suppress(InputError):
                for point in by_step(read_curves(result.folder)):
                    run.log(*point)
            run.summarise(final_values(result))
            run.close(finished=True)
    verdict = Verdict(study)
    if any(finding.finished for finding in verdict.analysis.findings):
        verdict.log()
