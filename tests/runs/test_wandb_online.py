"""`wandb.mode=online` against a stand-in for W&B's online runs. Offline runs are real."""

import shutil
import signal
import threading
from types import SimpleNamespace

import pytest
import wandb

from ablations.runs import wandb_run
from tests import commands
from tests.commands import only_run, result_of
from tests.offline_wandb import read_runs
from tests.runs.quick import SYNTHETIC, train

TINY = *SYNTHETIC, "trainer.validations=1"
ONLINE, OFFLINE = "wandb.mode=online", "wandb.mode=offline"


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """A test gives it the behaviour of `on_init`, `on_log` and `on_finish`."""
    server, real_init = SimpleNamespace(inits=[]), wandb.init
    server.on_init = server.on_log = server.on_finish = lambda: None

    def init(**options):
        if options["mode"] == "offline":
            return real_init(**options)
        server.inits.append(options)
        server.on_init()
        return SimpleNamespace(
            define_metric=lambda name, step_metric: None,
            log=lambda values: server.on_log(),
            finish=lambda exit_code: server.on_finish(),
        )

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    monkeypatch.delenv("WANDB_MODE")  # it would keep the stand-in from being asked
    return server


@pytest.fixture(scope="module")
def logged_offline(tmp_path_factory):
    out = tmp_path_factory.mktemp("offline")
    train(out, *TINY, OFFLINE)
    return out


@pytest.fixture
def run(logged_offline, tmp_path):
    shutil.copytree(logged_offline, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("debug*"))
    return only_run(tmp_path)


def fail():
    raise TimeoutError("no network")


def offline_files(run, pattern="offline-run-*"):
    return sorted(path.read_bytes() for path in run.glob(f"wandb/{pattern}/*.wandb"))


@pytest.mark.parametrize("failing", ["on_init", "on_log", "on_finish"])
def test_a_failed_upload_keeps_the_offline_run_and_is_tried_again(run, server, capsys, failing):
    before = offline_files(run)
    setattr(server, failing, fail)
    train(run.parent, *TINY, ONLINE)
    assert "W&B failed (no network)" in capsys.readouterr().out
    setattr(server, failing, lambda: None)
    for _ in range(2):
        train(run.parent, *TINY, ONLINE)
    assert len(server.inits) == 2
    assert offline_files(run) == before != []
    settings = server.inits[0]["settings"]
    assert settings.finish_timeout > 0 and settings.finish_timeout_raises  # so a lost upload gets no marker


def test_a_partial_offline_run_is_set_aside_only_once_another_takes_its_place(run, server):
    before = offline_files(run)
    next(run.glob("wandb/*-complete")).unlink()
    server.on_finish = fail
    train(run.parent, *TINY, ONLINE)
    assert offline_files(run) == before
    train(run.parent, *TINY, OFFLINE)
    assert offline_files(run, "superseded/*") == before and len(offline_files(run)) == 1


def test_each_project_and_entity_gets_the_run_once(run, server, monkeypatch):
    for destination in 2 * ["wandb.project=attn-arms", "wandb.project=other", "wandb.entity=lab"]:
        train(run.parent, *TINY, ONLINE, destination)
    sent = [(options["entity"], options["project"]) for options in server.inits]
    assert sent == [(None, "attn-arms"), (None, "other"), ("lab", "attn-arms")]
    for entity, count in (("lab", 3), ("team", 4)):
        monkeypatch.setenv("WANDB_ENTITY", entity)
        train(run.parent, *TINY, ONLINE)
        assert len(server.inits) == count


def test_a_marker_without_a_destination_stands_for_the_recorded_one(run, server):
    marker = next(run.glob("wandb/*-complete"))
    for mode in ("online", "offline"):
        marker.with_name(f"{marker.stem}.{mode}-complete").touch()
    marker.unlink()
    for mode in (ONLINE, OFFLINE):
        train(run.parent, *TINY, mode)
    assert not server.inits and len(offline_files(run)) == 1
    train(run.parent, *TINY, OFFLINE, "wandb.project=other")
    assert [offline.run["project"] for offline in read_runs(run)] == ["attn-arms", "other"]


@pytest.mark.parametrize("blocking", ["on_init", "on_finish"])
def test_a_silent_server_does_not_hold_up_a_run_that_must_stop(tmp_path, server, monkeypatch, blocking):
    released, timed_out = threading.Event(), []

    def signal_the_run():
        signal.raise_signal(signal.SIGUSR2)

    def block():
        signal_the_run()
        timed_out.append(not released.wait(60))

    monkeypatch.setattr(wandb_run, "PATIENCE_SECONDS", 0.01)
    server.on_log = signal_the_run
    setattr(server, blocking, block)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR2)):
        commands.train(tmp_path, *TINY, ONLINE)
    assert not timed_out
    released.set()
    assert result_of(only_run(tmp_path))["status"] == "running"
    assert list(tmp_path.glob("stages/*/resume.ckpt"))
