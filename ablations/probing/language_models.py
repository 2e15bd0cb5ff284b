"""Probe a language model: measure its losses on documents that end by quoting themselves."""

from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.console import printable, say
from ablations.data.dataset import evenly
from ablations.data.files.access import files_under
from ablations.errors import InputError
from ablations.probing.measuring import Probe
from ablations.probing.output import publish
from ablations.probing.passes import evaluating, loading
from ablations.probing.result import Measurement, ProbeResult, TextMeasurement
from ablations.probing.settings import TEXT_TOKENS, Layout, Setting

SUFFIXES = (".txt", ".md")
SPAN, CUE = 32, 4  # the tokens of a quote, and those at its start that nothing could predict
TOKENS_PER_QUOTE = 8 * SPAN
MAX_CHARACTERS = 32  # for each token, so that a book is not tokenised to its end


def read_texts(folder: Path) -> list[str]:
    files = files_under(folder) if folder.is_dir() else ()
    if not (paths := [path for path in files if path.suffix.lower() in SUFFIXES]):
        raise InputError(f"{folder} is no folder with texts.\nGive one with {' or '.join(SUFFIXES)} files.")
    texts = []
    for path in paths:
        try:
            texts.append(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise InputError(f"Cannot read {path}: {error}.\nRemove it, or save it as UTF-8.") from error
    return texts


def quoting_documents(texts: list[str], tokenizer: Any, tokens: int, limit: int) -> list[Tensor]:
    """Up to `limit` sequences [1,tokens], whose last eighth is spans drawn from their first half."""
    cut = (tokenizer(text[: MAX_CHARACTERS * tokens], truncation=True, max_length=tokens) for text in texts)
    found = list(dict.fromkeys(tuple(one["input_ids"]) for one in cut if len(one["input_ids"]) == tokens))
    if len(found) < 2:
        raise InputError(
            f"An interval needs 2 different texts of {tokens:,} tokens or more, but found {len(found)}.\n"
            "Give more or longer texts, or lower --tokens."
        )
    say(f"Taking {min(limit, len(found))} of the {len(found):,} different texts that are long enough.")
    quotes, documents = tokens // TOKENS_PER_QUOTE, list[Tensor]()
    for number in evenly(len(found), limit):
        text = torch.tensor(found[number])
        # Spans start anywhere in a tile, and never overlap.
        draw = Random(len(documents))
        sources = draw.sample(range(1 + draw.randrange(SPAN), tokens // 2 - SPAN, SPAN + 1), quotes)
        documents.append(torch.cat([text[: -quotes * SPAN], *(text[at : at + SPAN] for at in sources)])[None])
    return documents


class Losses(nn.Module):
    """A language model's mean loss in the second half of a document, on [its ordinary text, its quotes]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, document: Tensor) -> Tensor:
        scored, quoted = document.shape[1] // 2, document.shape[1] // TOKENS_PER_QUOTE * SPAN
        logits = self.model(document, use_cache=False, logits_to_keep=scored + 1).logits[0, -scored - 1 : -1]
        losses = F.cross_entropy(logits.float(), document[0, -scored:], reduction="none")
        text, quotes = losses[:-quoted], losses[-quoted:].view(-1, SPAN)[:, CUE:]
        return torch.stack([text.mean(), quotes.mean()]).double()


def context_length(name: str, asked: int | None) -> int:
    """The tokens of each document: those asked for, or the default as far as the model takes it."""
    try:
        from transformers import AutoConfig
    except ModuleNotFoundError as error:
        raise InputError(f"hf:{name} needs transformers.\nInstall it: pip install transformers") from error
    with loading(name, "hf:FOLDER"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    limit = getattr(config, "max_position_embeddings", None) or asked or TEXT_TOKENS
    if asked and asked > limit:
        raise InputError(f"{name} takes up to {limit:,} tokens, not {asked:,}.\nGive --tokens {limit}.")
    return asked or min(TEXT_TOKENS, limit)


def load_language_model(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer, from the Hugging Face Hub or a folder."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with loading(name, "hf:FOLDER"):
        options = {"attn_implementation": "sdpa", "dtype": torch.float32, "use_safetensors": True}
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False, truncation_side="right")


def probe_text(
    model: Any,
    documents: list[Tensor],
    settings: list[Setting],
    max_error: float,
    name: str,
    out: Path | None,
) -> None:
    """Measure a language model's loss on the ordinary text and on the quotes of each document."""
    tokens = documents[0].shape[1]
    say(f"Probing {printable(name)}: {len(settings)} settings on {tokens:,} tokens.")
    with evaluating(model := Losses(model)):
        probe = Probe(model, documents, Layout((), 0), torch.sub, "torch")
        measured = probe.run(settings)
    dense = torch.stack([reference.output for reference in probe.references])  # [documents,2]
    baseline = Measurement([0.0] * dense.numel(), Setting((tokens,), "dense", 1.0, 1, 1.0), [], 1.0, "torch")
    trials: list[Measurement] = []
    for trial in baseline, *measured:
        rises = dense.new_tensor(trial.errors).view_as(dense)
        (text, quoted), losses = rises.T.tolist(), (dense + rises).mean(0).tolist()
        trials.append(TextMeasurement(**vars(trial) | {"errors": text}, quoted_errors=quoted, losses=losses))
    facts, warnings = probe.facts(trials), probe.warnings(trials)
    facts["Tokens"] = f"{tokens:,} of each document, the last eighth in quotes"
    if not dense[:, 1].mean() < dense[:, 0].mean() / 2:
        warnings.append("Even with dense attention the model hardly predicts quotes, so they test no recall.")
    found = ProbeResult(name, probe.layout, max_error, "rise of the loss on text", trials, facts, warnings)
    publish(found, out, probe.started)
