import re
from contextlib import suppress
from functools import cache

import pytest

from ablations.api.train import compose_run
from ablations.config.keys import flatten, is_under, plain, with_values
from ablations.config.schema import built_in_schemas
from ablations.identity.run import exemptions
from ablations.runs.run import Run
from ablations.training.hardware import Hardware
from tests.spectral.building import run_of

# Sizes are spelled out, so that tuning a default does not move the pinned hashes.
SPECTRAL = (
    "attn=additive data.window=4 model.dim=32 model.depth=2 model.num_heads=2 model.mlp_ratio=2 "
    "model.rope_period=null pretrain.lr=1e-3 finetune.lr=1e-3 finetune.optimizer=muon finetune.warmup=0.05 "
    "finetune.weight_decay=0.05 finetune.mosaic=2"
)
VIDEO = "task=video model.dim=64 model.depth=2 model.num_heads=2 model.mlp_ratio=2 finetune.lr=1e-3"


@cache
def names(*overrides):
    run = run_of(*overrides)
    return [*(stage.folder.name for stage in run.stages), run.folder.name]


def test_stored_folders_keep_their_names():
    assert names("debug=smoke", *SPECTRAL.split()) == [
        "pretrain-additive-seed0-3f262cbc36ec",
        "finetune-additive-seed0-74f1883412bb",
        "additive-seed0-d956f3fb3b71",
    ]
    assert names("debug=smoke", *VIDEO.split()) == [
        "finetune-ltm-seed0-5e2a82734e8c",
        "ltm-seed0-910d2eae75e7",
    ]


@pytest.mark.parametrize(
    "override",
    [
        "out=elsewhere",
        "trainer.workers=2",
        "trainer.devices=2",
        "trainer.accumulate=2",
        "trainer.activation_checkpointing=true",
        "trainer.log_every=1",
        "wandb.mode=disabled",
        "ltm.backend=reference",
        "logger=tensorboard",
        "callbacks=model_summary",
        "model.rope_base=100",
    ],
)
def test_what_cannot_change_a_result_keeps_the_folders(override):
    assert names("attn=sparse", override) == names("attn=sparse")


def test_a_setting_that_the_arm_ignores_keeps_the_folders():
    run = run_of("attn=sparse")
    assert Run(with_values(run.config, {"fusion_init_scale": 0.3}), run.hardware).folders == run.folders


def test_one_setting_spelled_two_ways_is_one_run():
    assert names("attn=additive", "fusion=unit") == names("attn=additive", "fusion_init_scale=1")
    assert names("finetune.lr=[1e-3]") == names("finetune.lr=0.001")
    steps = run_of("finetune.epochs=2").stages[-1].recipe.steps
    assert names("finetune.epochs=2") == names(f"finetune.steps={steps}")


@pytest.mark.parametrize(
    ("override", "pretraining_is_shared"),
    [
        ("seed=1", False),
        ("trainer.precision=bf16", False),
        ("pretrain.batch_size=32", False),
        ("pretrain.hidden_bands=0.5", False),
        ("model.wavelength_code=0", False),
        ("model.rope_period=8", False),
        ("decoder.depth=3", False),
        ("attn.qk_norm=true", False),
        ("ltm.topk=3", False),
        ("data.split_seed=1", False),
        ("data.gap=1", False),
        ("data.window=8", False),
        ("finetune.lr=1e-5", True),
        ("finetune.readout=cls", True),
        ("finetune.freeze_encoder=true", True),
    ],
)
def test_what_can_change_a_result_gets_new_folders(override, pretraining_is_shared):
    changed, usual = names("attn=sparse", override), names("attn=sparse")
    assert [a == b for a, b in zip(changed, usual, strict=True)] == [pretraining_is_shared, False, False]


def other_values(value, rule):
    """Values of the same kind, then those that the rule's wording names, then some of every kind."""
    if isinstance(value, bool):
        near = [not value]
    elif isinstance(value, list):
        near = [
            [*value[:at], other, *value[at + 1 :]]
            for at, entry in enumerate(value)
            for other in other_values(entry, None)
        ]
    else:
        near = [value * 2, value + 1, value / 2, value // 2] if isinstance(value, int | float) else []
    named = re.findall(r"\w+", rule.wording) if rule else []
    options = [*near, *named, "minmax", 4, 0.5, 32, True, "tests.own:toy"]
    return [one for one in options if one != value and (rule is None or rule.accepts(one))]


def effects(settings, only=""):
    """Change each setting in turn: its key, and whether the folder changed. None if no other value builds."""
    rules, run = settings.rules, Run.checked(settings, Hardware("cpu", "fp32", 1, 1))
    for key, value in flatten(plain(run.config)).items():
        if key.startswith(only) and not key.endswith(("_target_", ".schema")) and not is_under(key, ["plan"]):
            changed = None
            for other in other_values(value, rules.get(key)):
                with suppress(ValueError, TypeError, OSError):
                    changed = run.with_values({key: other}).folder.name != run.folder.name
                    break
            yield key, changed


@pytest.mark.parametrize("task", built_in_schemas())
def test_every_setting_of_a_built_in_task_is_in_the_identity_unless_it_is_exempt(task):
    schema, words = built_in_schemas()[task], (f"task={task}", "debug=smoke")
    words += ("own.module=tests.own.toy", "+own.options.dim=8") if task == "own" else ()
    values = plain((settings := compose_run(*words)).config)
    exempt = set.intersection(*(set(exemptions(schema, values, stage)) for stage in values["task"]["stages"]))
    exempt |= {f"{stage}.epochs" for stage in values["task"]["stages"]}
    found = {key for key, changed in effects(settings) if not changed}
    for arm in schema.shipped_arms.keys() & {"additive", "sparse", "random"}:  # they have keys of their own
        of_arm = effects(compose_run(*words, f"{schema.arm_key}={arm}"), only=f"{schema.arm_key}.")
        found |= {key for key, changed in of_arm if changed is False}
    assert "trainer.workers" in found and [key for key in found if not is_under(key, exempt)] == []
    # What is exempt because something else stands for it must still change the identity.
    stood_for = {
        key for key in found if is_under(key, ["data", "evaluation"]) and flatten(values)[key] is not None
    }
    assert stood_for == {"evaluation.batch_size"}
