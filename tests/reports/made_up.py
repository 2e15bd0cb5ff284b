"""Made-up studies, written as real runs write them."""

import json

import numpy as np
from matplotlib.image import imsave

from ablations.store.curves import Point, write_curves
from ablations.store.manifest import TEST
from ablations.store.records import write_record
from ablations.store.study import Check, Plan, PlannedRun, Question, Study, load_study

METRIC = "test/id/miou"
BAND_SETS = {"id": 1.0, "shift": 0.9, "unseen": 0.7, "all": 1.05}
SCORES = {
    "less": [0.412, 0.447, 0.398, 0.431, 0.425],
    "full": [0.455, 0.497, 0.436, 0.483, 0.466],
    "additive": [0.431, 0.439, 0.425, 0.444, 0.419],
}


def full_result(arm, seed, score, size):
    metrics = {}
    for name, fraction in BAND_SETS.items():
        value = score * fraction
        metrics |= {
            f"test/{name}/miou": value,
            f"test/{name}/oa": value + 0.2,
            f"test/{name}/loss": 2 - value,
        }
    return {
        "status": "finished",
        "arm": arm,
        "seed": seed,
        "task": "spectral",
        "metrics": metrics | {f"test/id/iou/class {index}": score * index / 8 for index in range(16)},
        "stages": [{"name": name, "lr": 0.001, "lr_at_edge": False} for name in ("pretrain", "finetune")],
        "costs": {
            "parameters": 210_000 + 9_000 * size,
            "flops": 84e6 * (1 + size),
            "step_seconds": 0.05 * (1 + size) + seed / 1e4,
            "train_seconds": 100,
            "peak_memory_bytes": 6e8 + 2e8 * size,
        },
        "baselines": {"logistic regression": {METRIC: 0.38}, "nearest label": {METRIC: 0.29}},
        "fingerprints": {
            "data": "da7a",
            "batches": f"ba{seed}",
            "manifests": {part: {"family": "f", "source": "c0de"} for part in ("pretrain", "finetune", TEST)},
            "start": {f"block{index}.weight(8, 8)": f"{seed}a{index}" for index in range(100)} | {arm: "0"},
        },
        "provenance": {
            "versions": {"python": "3.11.7", "torch": "2.14.1"},
            "git": {"commit": "0123456789abcdef", "diff": ""},
            "hardware": {"device": "Some CPU", "devices": 1, "threads": 2},
        },
    }


def full_curves(score, seed, steps):
    noise = np.random.default_rng(seed).normal(0, 0.02, steps + 1).tolist()
    for stage, validation in (("pretrain", "val/loss"), ("finetune", "val/id/miou")):
        for step in range(1, steps + 1):
            learnt = score * (1 - 0.02 ** (step / steps))
            yield Point(stage, step, "train/loss", 1 - 1.5 * learnt + noise[step])
            yield Point(stage, step, "train/lr", 0.001)
            if step % max(1, steps // 6) == 0:
                yield Point(stage, step, validation, learnt if stage == "finetune" else 1 - learnt)


def make_study(out, scores=SCORES, *, groups=("",), steps=0, checks=(), baseline=None, **question):
    """One finished run for each score. With `steps`, runs hold all that a run can; without, the least."""
    runs = []
    for position, group in enumerate(groups):
        for size, (label, values) in enumerate(scores.items()):
            for seed, score in enumerate(values):
                runs.append(PlannedRun(label, group, seed, f"runs/group{position}-arm{size}-seed{seed}"))
                folder = out / runs[-1].folder_name
                folder.mkdir(parents=True)
                result = {"status": "finished", "arm": label, "seed": seed, "metrics": {METRIC: score}}
                if steps:
                    result = full_result(label, seed, score, size)
                    write_curves(folder, full_curves(score, seed, steps))
                    imsave(folder / "prediction.png", np.random.default_rng(seed).random((30, 120)))
                write_record(folder / "result.json", result)
    asked = {"metric": METRIC, "direction": "max", "margin": 0.01} | question
    seeds = sorted({run.seed for run in runs})
    plan = Plan(
        ["attn"], baseline or next(iter(scores)), seeds, [Question(group, **asked) for group in groups]
    )
    folder = out / "studies" / "abc-1a2b3c"
    folder.mkdir(parents=True)
    checks = [Check(*check) for check in checks]
    study = Study(
        folder=folder,
        name="abc",
        command="python train.py -m sweep=abc",
        plan=plan,
        runs=runs,
        checks=checks,
        wandb={"project": "arms"},
        late_pairs=[],
    )
    study.save()
    return load_study(folder)


def run_of(study, label, seed):
    return next(study.folder_of(run) for run in study.runs if (run.label, run.seed) == (label, seed))


def edit(study, label, seed, /, **changes):
    """Replace some keys of a run's result, valid or not."""
    path = run_of(study, label, seed) / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
