"""`arms inspect`, as a command."""

import json

import numpy as np

from tests.commands import arms, refusal
from tests.files import writers


def test_json_counts_bands_before_any_are_dropped(tmp_path, capsys):
    wavelengths = writers.make_wavelengths()
    header = writers.write_envi(tmp_path / "a.img", writers.make_cube(), wavelengths, bbl="{1,0,1,1,1,1}")
    arms("inspect", "--json", header)
    facts = json.loads(capsys.readouterr().out)
    assert [facts[key] for key in ("rows", "columns", "bands", "usable_bands")] == [11, 14, 6, 5]
    assert facts["wavelengths_nm"] == wavelengths.tolist()


def test_an_ambiguous_file_names_the_option_that_resolves_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = writers.write_matlab(tmp_path / "two.mat", raw=np.ones((4, 5, 6)), corrected=np.ones((4, 5, 3)))
    said = refusal(arms, "inspect", file)
    assert "raw" in said and "corrected" in said and "--variable" in said
    arms("inspect", file, "--variable", "raw")
    assert (tmp_path / "two.mat.preview.png").exists()
