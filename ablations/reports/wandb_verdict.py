"""A study's answer in W&B: one run with the verdicts, the paired differences and the references."""

from contextlib import suppress
from typing import Any

from ablations.errors import InputError
from ablations.identity.hashing import fingerprint
from ablations.launchers.queue import read_submissions
from ablations.reports.analysis import Analysis
from ablations.reports.findings import Finding
from ablations.reports.gallery import Gallery
from ablations.reports.tables import numbers_of
from ablations.reports.wording import headed, plain
from ablations.runs.wandb_run import WandbRun, by_step, final_values, study_tags
from ablations.store.curves import read_curves
from ablations.store.result import read_state
from ablations.store.study import Study
from ablations.training.signals import StopFlag

COLUMNS: list[Any] = ["group", "arm", "seeds", "score", "difference", "low", "high", "verdict"]


class Verdict:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.study, self.gallery = analysis, analysis.study, Gallery(analysis)
        records = [  # under the arms' planned names, so that renaming one makes no new run
            numbers_of(finding, row) | {"arm": row.arm.name if row.arm else row.name, "score": row.score.mean}
            for finding in analysis.findings
            for row in finding.rows
        ]
        self.rows = [[record[key] for key in COLUMNS] for record in records]
        # An offline run cannot be changed, so a new answer is a new run.
        self.id = fingerprint([self.study.folder.name, self.rows])
        self.is_logged = any(self.study.folder.glob(f"wandb/{self.id}.*-complete"))

    def figures(self, finding: Finding) -> list[str]:
        """Its paired differences and scores against its settings, by their names in `figures/`."""
        sections = (self.gallery.sections[finding.heading, name] for name in ("differences", "factors"))
        return [self.gallery.names[drawing] for drawings in sections for drawing in drawings]

    def log(self) -> None:
        study, headlines = self.study, plain(" ".join(self.analysis.headlines))
        settings = study.wandb | {"notes": headed(headlines, study.wandb.get("notes") or "", " ")}
        config = {"study": f"{study.folder.name}-verdict", "label": "verdict", "command": study.command}
        run = WandbRun(study.folder, settings, self.id, f"{study.name}: verdict", config, StopFlag())
        run.open()
        if run.remote is not None:
            import wandb

            with run.tolerantly():
                values: dict[str, Any] = {"verdicts": wandb.Table(COLUMNS, self.rows), "verdict": headlines}
                for name in (name for finding in self.analysis.findings for name in self.figures(finding)):
                    values[f"figures/{name}"] = wandb.Image(str(study.folder / f"figures/{name}.png"))
                run.remote.log(values)
        run.close(finished=True)


def log_study(study: Study, analysis: Analysis) -> None:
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
    verdict = Verdict(analysis)
    if any(finding.finished for finding in verdict.analysis.findings):
        verdict.log()
