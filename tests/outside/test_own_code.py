"""All of a user's code is hashed, what is hashed is what runs, and Python's imports are left as they were."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import ablations
from ablations.identity.snapshot import Source, code_snapshot, load_user_code, user_files
from tests.commands import QUICK, ROOT, result_of
from tests.outside.test_own_operator import edit, folder_of
from tests.spectral.building import run_of

TINY = ("task=synthetic", *QUICK, "model.depth=1")
EXTENDED = """
from dataclasses import replace
from ablations.tasks.synthetic.task import SyntheticTask

SCHEMA = replace(
    SyntheticTask.schema,
    open_sections=("attn", "data", "finetune", "more", "precision", "trainer.mine"),
    exempt=SyntheticTask.schema.exempt | {"more.chatter": "it only prints"},
)

class Extended(SyntheticTask):
    schema = SCHEMA

    def model_identity(self, stage):
        return {"more": "all the same"}

    def data_identity(self, stage):
        return {}
"""
EXTENDED_YAML = """# @package _global_
defaults: [synthetic, _self_]
task: {_target_: extended.Extended, schema: extended.SCHEMA}
finetune: {backend: 1}
trainer: {mine: 1}
precision: 1
more: {epochs: 1, chatter: 1, layers: [{_target_: layers.First}]}
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:  # those that a test imported as a notebook would
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(**files):
    for name, text in files.items():
        file = Path(f"{name.replace('__', '/')}.py")
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)


def test_a_subclass_cannot_lose_a_setting_or_code_whatever_its_name():
    write(extended=EXTENDED, layers="class First: ...\nclass Second: ...")
    for name, text in {"task/extended": EXTENDED_YAML, "model/tiny/extended": None}.items():
        Path(f"conf/{name}").parent.mkdir(parents=True)
        Path(f"conf/{name}.yaml").write_text(text or (ROOT / "conf/model/tiny/synthetic.yaml").read_text())

    def folder(*overrides):
        with code_snapshot():
            return run_of("task=extended", *overrides, config_dir="conf").folder

    changes = [f"{key}=2" for key in ("finetune.backend", "trainer.mine", "precision", "more.epochs")]
    changes += ["data.symbols=4", "more.layers=[{_target_:layers.Second}]", "+more.options.bias=null"]
    folders = [folder(), *map(folder, changes)]
    assert folder("more.chatter=2") == folders[0]
    edit(Path("layers.py"), "First: ...", "First: pass")
    assert len({*folders, folder()}) == len(folders) + 1


def test_a_users_data_class_has_its_code_and_all_its_settings_hashed():
    fixed = "indian_pines(window=4, block=8, gap=0, split_seed=0)"
    write(ground=f"from ablations.data.indian_pines import *\ndef pines(**others):\n    return {fixed}")
    own = "data._target_=ground.pines"
    folders = [folder_of(), folder_of(own), folder_of(own, "data.split_seed=1")]
    edit(Path("ground.py"), "others", "rest")
    assert len({*folders, folder_of(own)}) == 4
    assert run_of(own).code.sources.keys() == {"ground"}


@pytest.mark.parametrize(
    "text",
    [
        "import sys\nsys.path.append('vendor')\nfrom helper import VALUE",
        "import sys\nsys.path.insert(0, 'vendor')\nfrom helper import VALUE\nsys.path.pop(0)",
        "import sys\nsys.path.append('vendor')\ndef later():\n    import helper\nVALUE = 1",
        "from importlib import import_module\nVALUE = import_module('vendor.' + 'helper').VALUE",
    ],
)
def test_a_helper_is_seen_however_it_is_imported_and_whoever_imported_it_first(text):
    write(first=text, second=text, vendor__helper="VALUE = 1")
    imports = list(sys.path), list(sys.meta_path), importlib.import_module
    with code_snapshot():
        for name in ("first", "second"):
            sent = load_user_code(name).sources
            assert {Path(source.file).name for source in sent.values()} == {f"{name}.py", "helper.py"}
    assert (sys.path, sys.meta_path, importlib.import_module) == imports
    assert not {"first", "helper", "vendor", "vendor.helper"} & sys.modules.keys()

    write(second="raise SystemExit", vendor__helper="VALUE = 2")
    with code_snapshot(sent):  # as a queued job does
        assert load_user_code("second").sources == sent and sys.modules["second"].VALUE == 1


def test_a_module_that_is_imported_only_as_the_code_runs_joins_the_snapshot():
    write(first="from importlib import import_module\ndef build(name):\n    import_module(name)", late="")
    with code_snapshot():
        load_user_code("first")
        sys.modules["first"].build("late")
        assert {Path(file).name for file in user_files()} == {"first.py", "late.py"}


def test_a_notebooks_own_modules_are_neither_run_nor_touched(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(sunau="from kit import part\nVALUE = part.VALUE", kit__part="VALUE = 1")  # Python has a `sunau` too
    theirs, kit = importlib.import_module("sunau"), sys.modules["kit"]
    monkeypatch.setitem(sys.modules, "kit", kit)
    write(kit__part="VALUE = 22")
    with code_snapshot():
        with code_snapshot(load_user_code("sunau").sources):
            ours = sys.modules["sunau"]
        assert ours.VALUE == 22 and sys.modules["sunau"] is ours
    assert sys.modules["sunau"] is theirs and kit.part is sys.modules["kit.part"] and kit.part.VALUE == 1
    write(kit__part="VALUE = 333")
    assert importlib.reload(kit.part).VALUE == 333


def test_a_workers_jobs_share_a_module_until_its_source_differs():
    def module_of_job(text):
        with code_snapshot({"job": (source := Source("job.py", text))}):
            assert load_user_code("job").sources == {"job": source}
            return sys.modules["job"]

    first, second, third = map(module_of_job, ["VALUE = 1", "VALUE = 1", "VALUE = 2"])
    assert first is second and third.VALUE == 2


def test_a_folder_whose_record_disagrees_is_not_reused():
    first = ablations.train(*TINY)
    other = run_of(*TINY, "model.rope_base=7")
    shutil.copytree(first.folder, other.folder)
    with pytest.raises(ablations.InputError, match=r"model\.rope_base is 100\.0 there, and 7 here"):
        ablations.train(*TINY, "model.rope_base=7")
    shutil.rmtree(other.folder)
    shutil.copytree(Path("runs", first.stages[0].folder), other.stages[0].folder)
    with pytest.raises(ablations.InputError, match="holds another stage's record"):
        ablations.train(*TINY, "model.rope_base=7")
    assert ablations.train(*TINY, "model.rope_base=7", "fresh=true").metrics != first.metrics


def test_a_built_in_arm_takes_no_folder_of_a_users_operator_of_release_0_1_0():
    plain = run_of("attn=linear")
    old = ROOT / "tests/stored/0.1.0/finished"
    record = result_of(next(old.glob("less-*")))
    record["config"]["attn"]["_target_"] = "theirs.Theirs"
    plain.folder.mkdir(parents=True)
    (plain.folder / "result.json").write_text(json.dumps(record))
    shutil.copytree(next(old.glob("stages/pretrain-less-*")), plain.stages[0].folder)

    new = run_of("attn=linear")
    assert not set(new.folders) & set(plain.folders) and "another operator" in new.identity.why_new()
    assert run_of("attn=linear", "finetune.lr=1e-5").stages[0] == new.stages[0]
    shutil.rmtree(plain.folder)  # its stage is still there
    assert run_of("attn=linear").folders == new.folders
