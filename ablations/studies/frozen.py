"""A study under way, in a form that another process can take up. Nothing here imports torch at once."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ablations.config.keys import plain, read_only
from ablations.config.schema import Values
from ablations.config.settings import Composed, resolve
from ablations.errors import InputError
from ablations.identity.sources import Source
from ablations.store.manifest import Manifest
from ablations.store.study import PlannedRun, load_study

if TYPE_CHECKING:
    from ablations.studies.waves import Waves


class FrozenRun(NamedTuple):
    planned: PlannedRun
    composed: Composed
    place: Values  # its `name`, `rung` and `by` in the grid
    config: Values  # with what the checks have settled
    hardware: Values
    group: str


@dataclass(frozen=True)
class FrozenWaves:
    """It holds the configs and the user's code, so no later edit reaches the study."""

    folder: Path
    runs: list[FrozenRun]
    sources: dict[str, Source]
    environment: dict[str, str]
    asked: set[PlannedRun]
    cleared: set[Path]
    manifests: dict[str, Manifest]  # by family, as the launch measured them

    @classmethod
    def of(cls, waves: "Waves") -> "FrozenWaves":
        from ablations.runs.measuring import MEASURED

        runs, sources = [], dict[str, Source]()
        for planned, settings, run in waves.tuner.runs:
            place = {"name": settings.name, "rung": settings.rung, "by": settings.by}
            config, hardware = plain(run.config), asdict(run.hardware)
            runs.append(FrozenRun(planned, settings.composed, place, config, hardware, run.group))
            sources |= run.code.sources
        return cls(
            waves.study.folder, runs, sources, waves.environment, waves.asked, waves.cleared, dict(MEASURED)
        )

    def thawed(self) -> "Waves":
        """Call this with `sources` pinned."""
        from ablations.runs.measuring import MEASURED
        from ablations.runs.run import Run
        from ablations.studies.planning import GridRun
        from ablations.studies.waves import Waves
        from ablations.training.hardware import Hardware

        MEASURED.update(self.manifests)
        runs = []
        for planned, composed, place, config, hardware, group in self.runs:
            run = Run(read_only(config), Hardware(**hardware), group)
            if run.folder.name != planned.folder_name:
                raise InputError("A file that the runs read has changed since the study was launched.")
            runs.append(GridRun(planned, replace(resolve(composed), **place), run))
        waves = Waves(load_study(self.folder), runs, self.environment)
        waves.asked, waves.cleared = self.asked, self.cleared
        return waves
