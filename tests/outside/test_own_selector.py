"""A selector in a user's file."""

import json
import sys

import pytest

import ablations
from tests.commands import QUICK
from tests.outside.test_own_operator import edit, folder_of
from tests.spectral.building import run_of

SOURCE = """
import torch.nn.functional as F

def cosine(queries, keys):
    return F.normalize(queries.means, dim=-1) @ F.normalize(keys.means, dim=-1).mT

def of_the_batch(queries, keys):
    return cosine(queries, keys).mean((0, 1))

def one_column(queries, keys):
    return cosine(queries, keys)[..., :1]
"""
SHORT = (*QUICK, "ltm.topk=2", "model.depth=1", "finetune.steps=1", "trainer.validations=1")
ARMS = [
    ("task=video", "memory=ltm"),
    ("attn=sparse", "pretrain.steps=0", "finetune.band_share=[0.1,0.1]"),
    ("task=synthetic", "attn=sparse"),
]


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "ranks.py").write_text(SOURCE)
    yield tmp_path / "ranks.py"
    sys.modules.pop("ranks", None)


def test_it_joins_a_study_with_one_override(ranks):
    study = ablations.study(*ARMS[1], *SHORT, "ltm.select=mean,ranks.cosine")
    (comparison,), (built_in, own) = study.comparisons, study.results
    assert comparison["arm"] == "sparse select=ranks.cosine" and own.unverified_costs == ["flops"]
    assert "normalize" in (own.folder / "operator/ranks.py").read_text()
    recalls = {run.metrics["test/id/mass_recall"] for run in (built_in, own)}
    assert len(recalls) == 2 and all(0 < recall < 1 for recall in recalls)
    checks = json.loads((study.folder / "study.json").read_text())["checks"]
    assert {check["name"]: check["outcome"] for check in checks}["Selector"] == "passed"


def test_the_synthetic_task_reports_its_mass_recall(ranks):
    result = ablations.train(*ARMS[2], *SHORT, "ltm.select=ranks.cosine")
    assert 0 < result.metrics["test/mass_recall"] < 1


@pytest.mark.parametrize("arm", ARMS)
def test_its_source_names_the_run_and_goes_with_a_job(ranks, arm):
    def folders():
        return [folder_of(*arm, f"ltm.select={name}") for name in ("mean", "minmax", "ranks.cosine")]

    before = folders()
    edit(ranks, "return F", "return -F")
    after = folders()
    assert before[:2] == after[:2] and len({*before, *after}) == 4
    assert "return -F" in run_of(*arm, "ltm.select=ranks.cosine").code.operator.sources["ranks"].text


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize(("name", "message"), [("of_the_batch", "other samples"), ("one_column", "returned")])
def test_an_unsound_one_is_refused_before_training(ranks, arm, name, message):
    with pytest.raises(ablations.InputError, match=message):
        ablations.check_arm(*arm, f"ltm.select=ranks.{name}")
