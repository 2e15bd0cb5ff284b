"""Which stages get jobs of their own, and what such a job leaves for its runs."""

from ablations.runs.runner import execute, execute_untested
from ablations.studies.planning import make_plan
from ablations.studies.waves import shared_stages
from ablations.training.hardware import local_hardware
from tests.commands import QUICK, grid_of

SMALL = ("model.depth=1", "trainer.validations=1", "finetune.band_share=[0.1,0.1]", "finetune.steps=1")
TWO_RUNS = "finetune.weight_decay=0.1,0.2"


def runs_of(out, *overrides):
    grid = grid_of(out, *QUICK, *SMALL, *overrides)
    return make_plan(grid, local_hardware)[1]


def outline(runs):
    return [(stage.title, len(stage.runs), len(stage.needs)) for stage in shared_stages(runs)]


def test_only_what_several_runs_need_is_shared(tmp_path):
    assert outline(runs_of(tmp_path, "seed=0,1")) == []
    runs = runs_of(tmp_path, "seed=0,1", TWO_RUNS)
    assert outline(runs) == [("pretrain of less, seed 0", 2, 0), ("pretrain of less, seed 1", 2, 0)]
    assert outline(runs[1:]) == [("pretrain of less, seed 1", 2, 0)]


def test_lists_of_learning_rates_share_those_that_they_have_in_common(tmp_path):
    runs = runs_of(tmp_path, "pretrain.lr=[1e-3,2e-3],[2e-3,4e-3]")
    assert outline(runs) == [("pretrain lr=0.002 of less, seed 0", 2, 0)]


def test_jobs_of_shared_stages_train_all_that_the_runs_have_in_common(tmp_path, capsys):
    runs = runs_of(tmp_path, "pretrain.lr=[1e-3,1e30]", "finetune.lr=[1e-3,2e-3],[2e-3,4e-3]")
    assert outline(runs) == [
        ("pretrain lr=0.001 of less, seed 0", 2, 0),
        ("pretrain lr=1e+30 of less, seed 0", 2, 0),
        ("finetune lr=0.002 of less, seed 0", 2, 2),
    ]
    run, statuses = runs[0].run, []
    for count, stage in enumerate(shared_stages(runs), 1):
        statuses.append(
            execute_untested(run, tmp_path / stage.folder_name, {}, (stage.stage, stage.lr)).status
        )
        assert len(list(tmp_path.glob("stages/*/stage.json"))) == count == 3 - len(shared_stages(runs))
    assert statuses == ["finished", "diverged", "finished"] and not run.folder.exists()

    capsys.readouterr()
    result = execute(run, {})
    assert capsys.readouterr().out.count(": reusing") == 3
    alone = execute(
        runs_of(tmp_path / "alone", "pretrain.lr=[1e-3,1e30]", "finetune.lr=[1e-3,2e-3]")[0].run, {}
    )
    assert (result.metrics, result.fingerprints) == (alone.metrics, alone.fingerprints)
    assert result.stages[-1].folder == alone.stages[-1].folder
