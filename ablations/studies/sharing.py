"""Find the stages that several runs have in common, so that each can be a job of its own."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ablations.identity.hashing import fingerprint
from ablations.identity.run import Stage
from ablations.launchers.queue import SharedStage
from ablations.runs.run import Objective, Run
from ablations.store.study import PlannedRun
from ablations.studies.planning import GridRun


class Share(NamedTuple):
    """One stage at one learning rate. Which folder it fills depends on the rates that won before it."""

    options: tuple[Stage, ...]
    earlier_choices: str  # what those rates are chosen by

    @property
    def done(self) -> bool:
        return any((option.folder / "stage.json").exists() for option in self.options)


def layers(run: Run) -> Iterator[list[Share]]:
    """The shares of each stage in turn. Each needs all those of the layer before it."""
    choices: dict[str, Objective] = {}
    for name in run.task.stages:
        by_rate = defaultdict(list)
        for stage in run.stages:
            if stage.name == name:
                by_rate[stage.recipe.lr].append(stage)
        yield [Share(tuple(options), fingerprint(choices)) for options in by_rate.values()]
        if len(by_rate) > 1:
            choices[name] = run.chosen_by(name)


def shared_stages(runs: list[GridRun]) -> list[SharedStage]:
    """The shared stages that remain to be trained, each after all that it needs.

    `runs` holds no run twice.
    """
    users: dict[Share, list[GridRun]] = defaultdict(list)
    earlier: dict[Share, list[Share]] = {}
    for each in runs:
        before: list[Share] = []
        for layer in layers(each.run):
            for share in layer:
                users[share].append(each)
                earlier[share] = before
            before = before + layer
    shared: dict[Share, SharedStage] = {}
    for share, sharing in users.items():
        if len(sharing) > 1 and not share.done:
            needs = [shared[other].folder_name for other in earlier[share] if other in shared]
            shared[share] = describe(share, sharing, needs)
    return list(shared.values())


def describe(share: Share, users: list[GridRun], needs: list[str]) -> SharedStage:
    stage, (first, _, run) = share.options[0], users[0]
    identity = fingerprint([[option.identity for option in share.options], share.earlier_choices])
    rate = f" lr={stage.recipe.lr:g}" if any(len(each.run.lrs(stage.name)) > 1 for each in users) else ""
    # Of the runs' names, what they have in common.
    words = [
        word for word in first.label.split() if all(word in each.planned.label.split() for each in users)
    ]
    group = first.group if all(each.planned.group == first.group for each in users) else ""
    owner = PlannedRun(" ".join(words) or run.config.arm, group, first.seed, "")
    return SharedStage(
        folder_name=f"shared-{stage.name}-{run.name}-{identity}",
        title=f"{stage.name}{rate} of {owner.title}",
        stage=stage.name,
        lr=stage.recipe.lr,
        needs=needs,
        runs=[each.planned.folder_name for each in users],
    )
