"""A finding in words: its headline, the reason for each verdict, and its method."""

from ablations.config.keys import flatten
from ablations.console import counted, listing, printable
from ablations.grouping import distinct, grouped
from ablations.reports.findings import Comparison, Finding
from ablations.reports.wording import Digits, named
from ablations.studies.statistics import MAX_SEEDS, MIN_SEEDS, POWER, detectable_effect, seeds_needed

MAX_EXPLAINED = 12  # arms whose verdicts are explained in the open
CLAIMS = {
    "better": "{arms} {be} better than {baseline}",
    "worse": "{arms} {be} worse than {baseline}",
    "equivalent": "{arms} {be} equivalent to {baseline}",
    "inconclusive": "the study cannot tell {arms} from {baseline}",
    "confounded": "the comparison of {arms} with {baseline} is confounded",
    "untuned": "there is no verdict on {arms} against {baseline}, since an arm is untuned",
    "incomplete": "the comparison of {arms} with {baseline} is incomplete",
    "too few seeds": "there are too few seeds to compare {arms} with {baseline}",
}


def headline(finding: Finding) -> str:
    """The verdict in a sentence."""
    lead = f"{f'{finding.heading}: on' if finding.heading else 'On'} {finding.metric_title},"
    if finding.plan_error:
        return finding.plan_error
    if not finding.finished:
        return f"{lead} there is no verdict, because no run has finished."
    if not finding.comparisons:
        return f"{lead} there is nothing to compare: {named(finding.arms[0].label)} is the only arm."
    arms = grouped((one.verdict, label) for label, one in finding.comparisons.items())
    claims = (
        claim.format(arms=named(*labels), be="are" if labels[1:] else "is", baseline=named(finding.baseline))
        for verdict, claim in CLAIMS.items()
        if (labels := arms.get(verdict))
    )
    return f"{lead} {'; '.join(claims)}{finding.if_late}."


def outlook(comparison: Comparison) -> dict[str, float | None]:
    """What an inconclusive study could have detected, and the seeds that a new one needs."""
    difference, finding = comparison.difference, comparison.finding
    if comparison.verdict != "inconclusive" or not difference.deviation:
        return {}
    return {
        "detectable": difference.deviation * detectable_effect(difference.n, finding.family, finding.looks),
        "seeds_for_mean": seeds_needed(difference.mean or 0, difference.deviation, finding.family),
        "seeds_for_margin": seeds_needed(finding.question.margin, difference.deviation, finding.family),
    }


def about(seeds: float | None) -> str:
    return f"about {seeds:,}" if seeds else f"over {MAX_SEEDS:,}"


def explain(comparison: Comparison, digits: Digits) -> str:
    """Why a comparison has its verdict."""
    difference, margin = comparison.difference, comparison.finding.question.margin
    pairs = f"{difference.n:,} of {counted(comparison.planned, 'planned pair')} can be compared"
    if apart := len(comparison.finished_seeds) - len(comparison.pairs):
        pairs += f" ({apart:,} {'is' if apart == 1 else 'are'} on different data)"
    if comparison.cause:
        return printable(comparison.cause)
    if comparison.verdict == "too few seeds":
        return f"{pairs}, and a verdict needs {MIN_SEEDS}."
    if comparison.verdict == "incomplete":
        return f"Only {pairs}. The interval of the rest is no verdict: runs seldom fail at random."
    change = f"It differs by {digits.signed(difference.mean)} over {difference.n:,} paired seeds"
    looks = comparison.finding.looks
    stop = f" It stopped there, of at most {looks[-1]:,}." if comparison.stopped_early else ""
    if comparison.verdict == "equivalent":
        return f"{change}, and the whole interval lies inside the margin of ±{margin:g}.{stop}"
    if not (ahead := outlook(comparison)):
        return f"{change}, and the interval excludes zero.{stop}"
    needs = f"{about(ahead['seeds_for_margin'])} seeds to detect one of {margin:g}, the margin"
    if abs(difference.mean or 0) > margin:
        needs = f"{about(ahead['seeds_for_mean'])} seeds to detect one of the size seen here"
        needs += f", or {about(ahead['seeds_for_margin'])} for one of {margin:g}, the margin" * (margin > 0)
    return (
        f"{change}, but the interval holds zero and reaches past the margin. This study could have detected "
        f"a difference of {digits.plain(ahead['detectable'])} ({POWER:.0%} power). A new one needs {needs}."
    )


def seed_settings(finding: Finding) -> list[str]:
    """The data settings that differ among the seeds of an arm."""
    values = grouped(
        ((arm.label, key), str(value))
        for arm in finding.arms
        for result in arm.results.values()
        for key, value in flatten({"data": result.config.get("data")}).items()
    )
    return distinct(printable(key) for (_, key), held in values.items() if len(set(held)) > 1)


def method(finding: Finding) -> str:
    """How the scores and the differences were found, so that a table can stand alone."""
    direction = "higher" if finding.sign > 0 else "lower"
    text = f"Mean ± standard deviation of {finding.metric_title} over seeds; {direction} is better."
    if finding.comparisons:
        correction = f", Bonferroni-corrected for {finding.family} comparisons" if finding.family > 1 else ""
        text += f" Differences from {finding.baseline} are paired by seed, with t intervals{correction}."
        text += f" The margin of equivalence is ±{finding.question.margin:g}."
    if finding.comparisons and len(finding.looks) > 1:
        text += (
            f" The study was to be judged after {listing(finding.looks, 20)} seeds, so the intervals are at "
            "Pocock's level. An arm stops at its first verdict, and its difference uses only its own seeds."
        )
    if late := [label for label, one in finding.comparisons.items() if one.arm.prespecified is False]:
        text += f" Not prespecified: {listing(late)}."
    if keys := listing(settings := seed_settings(finding)):
        new = "new splits" if all("split" in key for key in settings) else "other such values"
        text += f" Each seed has its own {keys}, shared by its arms, so the verdict speaks of {new} too."
    if finding.arms and all(arm.tuning for arm in finding.arms):
        text += " Each arm was tuned on validation, with other seeds."
    return text
