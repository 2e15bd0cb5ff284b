"""A folder of texts, as sequences of tokens that end by quoting themselves."""

from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ablations.console import say
from ablations.data.files.access import files_under
from ablations.data.imagery import evenly
from ablations.errors import InputError

SUFFIXES = (".txt", ".md")
SPAN, CUE = 32, 4  # the tokens of a quote, and those at its start that nothing could predict
TOKENS_PER_QUOTE = 8 * SPAN
MAX_CHARACTERS = 32  # for each token, so that a book is not tokenised to its end


def read_texts(folder: Path) -> list[str]:
    paths = (
        [path for path in files_under(folder) if path.suffix.lower() in SUFFIXES] if folder.is_dir() else []
    )
    if not paths:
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
    starts = (
        tokenizer(text[: MAX_CHARACTERS * tokens], truncation=True, max_length=tokens) for text in texts
    )
    found = list(dict.fromkeys(tuple(one["input_ids"]) for one in starts if len(one["input_ids"]) == tokens))
    if len(found) < 2:
        raise InputError(
            f"An interval needs 2 different texts of {tokens:,} tokens or more, but found {len(found)}.\n"
            "Give more or longer texts, or lower --tokens."
        )
    say(f"Taking {min(limit, len(found))} of the {len(found):,} different texts that are long enough.")
    quotes, documents = tokens // TOKENS_PER_QUOTE, list[Tensor]()
    for number in evenly(len(found), min(limit, len(found))):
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
        return torch.stack([losses[:-quoted].mean(), losses[-quoted:].view(-1, SPAN)[:, CUE:].mean()])
