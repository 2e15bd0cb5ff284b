"""Load a language model of `transformers`, and measure its losses under each setting."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ablations.console import with_progress
from ablations.errors import InputError
from ablations.kernels.switch import use_ltm
from ablations.probing.measuring import Subject, Survey, measure_speedups
from ablations.probing.passes import loading, run_pass
from ablations.probing.result import TextMeasurement
from ablations.probing.settings import Setting


def load_language_model(name: str, tokens: int) -> tuple[Any, Any]:
    """The model and its tokenizer, from the Hugging Face Hub or a folder."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    except ModuleNotFoundError as error:
        raise InputError(f"hf:{name} needs transformers.\nInstall it: pip install transformers") from error
    with loading(name, "hf:FOLDER"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if tokens > (most := getattr(config, "max_position_embeddings", None) or tokens):
        raise InputError(f"{name} takes up to {most:,} tokens, not {tokens:,}.\nGive --tokens {most}.")
    with loading(name, "hf:FOLDER"):
        options = {"attn_implementation": "sdpa", "dtype": torch.float32, "use_safetensors": True}
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False, truncation_side="right")


def run_text_trials(
    subject: Subject, documents: list[Tensor], settings: list[Setting]
) -> tuple[list[TextMeasurement], Survey]:
    """Dense attention's measurement, and then each setting's."""
    tokens, survey = documents[0].shape[1], Survey(subject.layout)
    losses = np.zeros((1 + len(settings), len(documents), 2))
    for number, row in with_progress("Passes", list(product(range(len(documents)), range(len(losses))))):
        attention = use_ltm(**settings[row - 1].options) if row else (survey := Survey(subject.layout))
        losses[row, number] = run_pass(subject.model, documents[number], attention).tolist()
    settings, speedups = (
        [Setting((tokens,), "dense", 1.0, 1), *settings],
        measure_speedups(subject, survey, settings),
    )
    trials = []
    for setting, own, speedup in zip(settings, losses, [1.0, *speedups], strict=True):
        (tile,), places, (text, quoted) = setting.tile, np.arange(tokens), (own - losses[0]).T.tolist()
        pairs = (places // tile).clip(max=setting.topk - 1) * tile + places % tile + 1
        density = float(pairs.sum() / (places + 1).sum())
        trials.append(
            TextMeasurement(text, setting, density, [], speedup, "torch", quoted, own.mean(0).tolist())
        )
    return trials, survey
