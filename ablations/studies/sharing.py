"""Find the stages that several runs have in common, so that each can be a job of its own."""

from collections import defaultdict
from typing import NamedTuple

from ablations.identity.hashing import fingerprint
from ablations.identity.run import Stage
from ablations.launchers.states import SharedStage
from ablations.runs.run import Objective
from ablations.store.study import PlannedRun
from ablations.studies.planning import GridRun


class Training(NamedTuple):
    """One stage at one learning rate. Which folder it fills depends on the learning rates that won before."""

    options: tuple[Stage, ...]
    earlier_choices: str  # what those are chosen by


def shared_stages(runs: list[GridRun]) -> list[SharedStage]:
    """The shared stages that remain to be trained, each after all that it needs. No run may come twice."""
    users: dict[Training, list[GridRun]] = defaultdict(list)
    needs: dict[Training, list[Training]] = {}
    for each in runs:
        before, choices = list[Training](), dict[str, Objective]()
        for name in each.run.task.stages:
            by_lr = defaultdict(list)
            for stage in (stage for stage in each.run.stages if stage.name == name):
                by_lr[stage.recipe.lr].append(stage)
            layer = [Training(tuple(options), fingerprint(choices)) for options in by_lr.values()]
            for training in layer:
                users[training].append(each)
                needs[training] = before
            before = before + layer
            if len(layer) > 1:
                choices[name] = each.run.chosen_by(name)
    shared: dict[Training, SharedStage] = {}
    for training, sharing in users.items():
        if len(sharing) > 1 and not any((one.folder / "stage.json").exists() for one in training.options):
            earlier = [shared[other].folder_name for other in needs[training] if other in shared]
            shared[training] = describe(training, sharing, earlier)
    return list(shared.values())


def describe(training: Training, users: list[GridRun], needs: list[str]) -> SharedStage:
    stage, (first, _, run) = training.options[0], users[0]
    identity = fingerprint([[option.identity for option in training.options], training.earlier_choices])
    lr = f" lr={stage.recipe.lr:g}" if any(len(each.run.lrs(stage.name)) > 1 for each in users) else ""
    # Of the runs' names, what they have in common.
    words = [word for word in first.label.split() if all(word in one.planned.label.split() for one in users)]
    group = first.group if all(each.planned.group == first.group for each in users) else ""
    owner = PlannedRun(" ".join(words) or run.config.arm, group, first.seed, "")
    name, title = f"shared-{stage.name}-{run.name}-{identity}", f"{stage.name}{lr} of {owner.title}"
    return SharedStage(name, title, stage.name, stage.recipe.lr, needs, [each.name for each in users])
