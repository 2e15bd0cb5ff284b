"""A study whose next jobs depend on the results of earlier ones."""

import pytest

import ablations
from ablations.launchers.queue import read_job_ids
from ablations.store.study import find_study
from tests.commands import QUICK
from tests.slurm.cluster import ON_SLURM

pytestmark = pytest.mark.slurm


def test_pilots_and_then_a_look_are_submitted_in_waves(tmp_path):
    # Only `additive` has the key, and a margin this wide decides at the first look.
    plan = ("plan.tune=fusion_init_scale", "plan.looks=[3,4]", "plan.margin=10", "plan.baseline=none")
    tiny = ("task=synthetic", *QUICK, "attn=none,additive", "fusion_init_scale=1", "finetune.lr=1e-9")
    found = ablations.study(*tiny, *plan, "trainer.accelerator=cpu", ON_SLURM, f"out={tmp_path}")
    study = find_study(tmp_path)
    assert [(row["verdict"], row["n"]) for row in found.comparisons] == [("equivalent", 3)]
    assert len(read_job_ids(study)) == 6 + len(study.pilots()) and len(study.pilots()) >= 3
    assert all(result.provenance.slurm_job for result in found.results)
    assert {one.config["fusion_init_scale"] for one in found.results if one.arm == "additive"} == {
        study.searches[0].chosen
    }
