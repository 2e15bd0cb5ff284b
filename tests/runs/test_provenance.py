import pytest

from ablations.runs.provenance import processor_name


@pytest.mark.parametrize(
    ("name", "recorded"),
    [("AMD EPYC", "AMD EPYC (family 23, model 1)"), ("AMD EPYC 7551", "AMD EPYC 7551")],
)
def test_a_processor_without_a_number_is_told_apart_by_its_family(tmp_path, name, recorded):
    info = tmp_path / "cpuinfo"
    info.write_text(f"cpu family\t: 23\nmodel\t\t: 1\nmodel name\t: {name}\npower management:\n")
    assert processor_name(info) == recorded
