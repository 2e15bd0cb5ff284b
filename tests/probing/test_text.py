"""`arms probe hf:FOLDER --text`, on a tiny model."""

import json
import sys
from random import Random

import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ablations.kernels import use_ltm
from ablations.probing.language_models import CUE, SPAN, quoting_documents, read_texts
from ablations.probing.result import ProbeResult, TextMeasurement
from ablations.probing.settings import Layout, Setting
from tests.commands import arms
from tests.kernels.decoders import decoder

PROBE = "probe", "hf:<b>model", "--text", "texts", "--tokens", "256"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("text"), {f"w{number}": number for number in range(32)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "<b>model")
    decoder("llama", max_position_embeddings=512).save_pretrained(folder / "<b>model")
    (folder / "texts").mkdir()
    for name, seed, length in ("a", 0, 600), ("b", 1, 600), ("copy", 1, 600), ("d", 2, 300), ("short", 3, 99):
        (folder / f"texts/{name}.txt").write_text(" ".join(Random(seed).choices(list(words), k=length)))
    (folder / "binary").mkdir()
    (folder / "binary/a.txt").write_bytes(b"\xff\xfe\x00")
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.setattr("ablations.probing.measuring.MAX_ROUNDS", 1)
    monkeypatch.chdir(folder)


def documents(folder, tokens):
    return quoting_documents(
        read_texts(folder / "texts"), AutoTokenizer.from_pretrained("<b>model"), tokens, 9
    )


def test_a_document_ends_with_different_spans_of_its_first_half(folder):
    found = documents(folder, 512)
    assert [one.shape for one in found] == [(1, 512)] * 2
    for (document,) in found:
        spans, quotes = document[:256].unfold(0, SPAN, 1), document[448:].view(2, 1, SPAN)
        first, second = (spans == quotes).all(2).nonzero()[:, 1]
        assert abs(first - second) > SPAN


def test_the_probe_reports_both_losses_beside_dense_attention_and_a_window(folder, capsys):
    arms(*PROBE, "--tiles", "8", "16", "--keep", "0.25", "1", "--max-error", "1e-4", "--out", "out")
    record, model = json.loads((folder / "out/probe.json").read_text()), decoder("llama")
    rows = record["rows"]
    expected = [
        ("dense", 1),
        ("mean", 8),
        ("mean", 4),
        ("recent", 8),
        ("mean", 32),
        ("mean", 16),
        ("recent", 32),
    ]
    assert [(row["select"], row["topk"]) for row in rows] == expected
    assert rows[1]["density"] == rows[3]["density"] == pytest.approx((64 * 65 / 2 + 192 * 60.5) / (128 * 257))

    tokens = torch.cat(documents(folder, 256))
    with torch.no_grad(), use_ltm(tile=8, topk=8):
        losses = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    for name, scored in ("text", losses[:, 127:-SPAN]), ("quoted", losses[:, CUE - SPAN :]):
        assert rows[1][f"{name}_loss"] == pytest.approx(scored.mean().item(), abs=1e-4)
    assert rows[1]["quoted_error"] == pytest.approx(rows[1]["quoted_loss"] - rows[0]["quoted_loss"])
    assert len(rows[1]["errors"]) == len(rows[1]["quoted_errors"]) == 3

    page, said = (folder / "out/probe.html").read_text(), " ".join(capsys.readouterr().out.split())
    assert rows[record["choice"]]["keep"] == 1 and "use_ltm(tile=" in said and "test no recall" in said
    assert "<b>model" not in page and "window" in page and page.count("<img") == 2
    assert "quoted_error_high" in (folder / "out/probe.csv").read_text()


def test_a_setting_is_chosen_only_if_both_losses_hold():
    def trial(topk, text, quoted):
        setting = Setting((8,), "mean", topk / 32, topk, topk / 32)
        return TextMeasurement(text, setting, [], 1, "torch", quoted, [3, 1])

    low, high, unsure = [0.01, 0.011], [0.5, 0.51], [-0.1, 0.1]
    trials = [trial(3, low, high), trial(4, high, low), trial(5, low, unsure), trial(6, low, low)]
    found = ProbeResult("model", Layout((), 0), 0.05, "loss", trials, {}, [])
    assert found.code == "with ablations.kernels.use_ltm(tile=8, topk=6):"
    trials.pop()
    assert found.code is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--tokens", "1024"], "takes up to 512 tokens"),
        (["--tokens", "100"], "at least 256"),
        (["--tiles", "64"], "leaves no tile of 64"),
        (["--tiles", "1,8,8"], "tokens in a tile"),
        (["--prefix", "0"], "--prefix has no effect"),
        (["--text", "absent"], "no folder with texts"),
        (["--text", "binary"], "save it as UTF-8"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    with pytest.raises(SystemExit, match=words):
        arms(*PROBE, "--tiles", "8", *arguments)


def test_the_defaults_fit_a_model_with_a_short_context(folder):
    arms("probe", "hf:<b>model", "--text", "texts", "--out", "defaults")
    rows = json.loads((folder / "defaults/probe.json").read_text())["rows"]
    assert {(*row["tile"], row["topk"]) for row in rows} == {(512, 1), (8, 8), (8, 16)}


def test_without_transformers_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="pip install transformers"):
        arms(*PROBE, "--tiles", "8")
