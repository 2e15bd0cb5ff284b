"""A user's own model, from their own folder."""

from pathlib import Path

import pytest

from ablations.launchers import submitter
from tests.own.folder import study, write
from tests.slurm.cluster import ON_SLURM

pytestmark = pytest.mark.slurm


def test_jobs_train_the_model_as_it_was_at_the_launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write()
    arms = {"mixer": "mean,gated", "drop": 0.3, "augment": True}
    here, follow = study("out=here", **arms), submitter.follow
    monkeypatch.setattr(submitter, "follow", lambda *a, **k: (Path("toy.py").unlink(), follow(*a, **k)))
    there = study("trainer.accelerator=cpu", ON_SLURM, **arms)
    assert [bool(result.provenance.slurm_job) for result in there.results] == [True, True]
    assert [result.metrics for result in there.results] == [result.metrics for result in here.results]
