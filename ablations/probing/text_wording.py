"""The findings of a language model's probe in words, under the names that `wording` has."""

from ablations.probing.result import ProbeResult, TextMeasurement, interval
from ablations.probing.settings import WINDOW, name_of

COLUMNS = ("tile", "select", "topk", "text", "text_rise", "quoted", "quoted_rise", "speedup")


def rise(differences: list[float]) -> str:
    mean, _, high = interval(differences)
    return f"{mean:+.3f} ± {high - mean:.3f}"


def cells(trial: TextMeasurement) -> list[str]:
    (tile,), select, _, topk = trial.setting
    text, quoted = (f"{loss:.3f}" for loss in trial.losses)
    if select == "dense":
        return ["", "dense", "", text, "", quoted, "", ""]
    setting = str(tile), "window" if select == WINDOW else name_of(select), str(topk)
    return [*setting, text, rise(trial.errors), quoted, rise(trial.quoted_errors), f"{trial.speedup:.2f}"]


def headline(found: ProbeResult) -> str:
    bound = f"both losses within {found.max_error:g} nats of dense attention's"
    if not found.chosen:
        return f"No setting is shown to keep {bound}."
    (tile,), select, _, topk = found.chosen.setting
    return (
        f"The cheapest setting with {bound} keeps {topk} tiles of {tile} tokens, chosen by {name_of(select)}."
    )


def detail(found: ProbeResult) -> str:
    if not (trial := found.chosen):
        return "Try a larger --keep or smaller --tiles. More documents narrow the intervals."
    return (
        f"It attends to {trial.density:.0%} of the token pairs. On this device and at this length its "
        f"attention takes {1 / trial.speedup:.2f} times as long as dense attention."
    )
