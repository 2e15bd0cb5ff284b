"""Run the real commands: in this process, which saves importing torch again, or in one of their own."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from ablations.commands import arms as arms_command
from ablations.commands import evaluate as evaluate_command
from ablations.commands import train as train_command

ROOT = Path(__file__).parents[1]
QUICK = ("debug=smoke", "wandb.mode=disabled")


def call(main, *arguments):
    with mock.patch.object(sys, "argv", ["command", *map(str, arguments)]):
        main()


def train(out, *overrides):
    """A smoke run or study. Hydra's flags, such as -m, may come anywhere."""
    flags = [word for word in overrides if str(word).startswith("-")]
    call(train_command.main, *flags, *QUICK, f"out={out}", *(word for word in overrides if word not in flags))


def grid_of(out, *overrides):
    """A study's points as they are composed, at their full size."""
    with mock.patch("ablations.api.study.run_study") as run_study:
        call(train_command.main, "-m", f"out={out}", *overrides)
    return run_study.call_args.args[0]


def evaluate(*overrides):
    call(evaluate_command.main, *overrides)


def arms(*arguments):
    call(arms_command.main, *arguments)


def refusal(command, *arguments):
    """The message with which a command exits, which must be short."""
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    message = stop.value.code
    assert isinstance(message, str) and len(message.splitlines()) <= 2, message
    return message


def spawn(*arguments, script="train.py", **options):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process, timeout=300):
    output = process.communicate(timeout=timeout)[0]
    assert process.returncode == 0, output
    return output


def wait_for(condition, process=None, timeout=240):
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return found


def run_folders(out):
    return sorted(path.parent for path in Path(out).glob("*/result.json"))


def only_run(out):
    (folder,) = run_folders(out)
    return folder


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def train_on_two_ranks(out, *overrides):
    """As torchrun would, but the ranks are forked: importing torch takes longer than a smoke run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    def rank(number):
        variables = shared | {"RANK": number, "LOCAL_RANK": number, "GROUP_RANK": 0}
        os.environ.update({name: str(value) for name, value in variables.items()})
        train(out, *overrides, "trainer.devices=2", "trainer.accelerator=cpu")

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[number]) for number in range(2)]
    for process in ranks:
        process.start()
    try:
        wait_for(lambda: any(one.exitcode for one in ranks) or not any(one.is_alive() for one in ranks))
        assert [process.exitcode for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
