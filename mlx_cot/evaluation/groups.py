"""Groups of runs that differ only in their seed, and the comparison of such groups."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_cot.evaluation.scores import MIN_SENTENCES, Score, compute_percentile_interval

if TYPE_CHECKING:
    from mlx_cot.evaluation.results import ModelResult


@dataclass(frozen=True, eq=False)
class RunGroup:
    """Models with the same settings and distinct seeds. Any other model is a group of its own."""

    name: str
    models: list[ModelResult]

    @cached_property
    def scores(self) -> dict[str, list[Score]]:
        """For each metric that every model has a value of, the models' scores."""
        scores = {name: [model.scores.get(name) for model in self.models] for name in self.models[0].scores}
        return {
            name: [score for score in members if score]
            for name, members in scores.items()
            if all(score and score.value is not None for score in members)
        }

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Each metric's mean and sample standard deviation over the seeds."""
        values = {name: np.array([score.value for score in scores]) for name, scores in self.scores.items()}
        hours = [model.run.audio_hours for model in self.models]
        return {
            "name": self.name,
            "models": [model.name for model in self.models],
            "seeds": [model.run.seed for model in self.models],
            "audio_hours": None if None in hours else float(np.mean(np.array(hours))),
            "mean": {name: float(array.mean()) for name, array in values.items()},
            "std": {name: float(array.std(ddof=1)) if len(array) > 1 else None for name, array in values.items()},
        }


def group_models(models: Sequence[ModelResult]) -> list[RunGroup]:
    """Group `models`, in the order of their first members."""
    groups: list[list[ModelResult]] = []
    for model in models:
        for members in groups:
            has_new_seed = all(member.run.seed != model.run.seed for member in members)
            if model.run.settings and model.run.settings == members[0].run.settings and has_new_seed:
                members.append(model)
                break
        else:
            groups.append([model])
    names = [_name_group([model.name for model in members]) for members in groups]
    return [
        RunGroup(name if names.count(name) == 1 else ", ".join(model.name for model in members), members)
        for name, members in zip(names, groups, strict=True)
    ]


def compare_groups(group: RunGroup, baseline: RunGroup, name: str) -> dict[str, Any]:
    """Return the mean of the metric `name` in `group` minus that in `baseline`, with a 95% interval.

    If both have several seeds, the variance is that of a paired bootstrap over sentences plus that of the means over
    seeds, with Welch's degrees of freedom. Otherwise the interval covers sentences only.
    """
    sides = group.scores[name], baseline.scores[name]
    difference = group.summary["mean"][name] - baseline.summary["mean"][name]
    covers_seeds = min(map(len, sides)) > 1
    interval = None
    if min(score.sentence_count for scores in sides for score in scores) >= MIN_SENTENCES:
        means = [np.mean([score.compute_bootstrap_values() for score in scores], axis=0) for scores in sides]
        resampled = means[0] - means[1]
        interval = compute_percentile_interval(resampled)
        if interval and covers_seeds:
            seed_variances = [side.summary["std"][name] ** 2 / len(side.models) for side in (group, baseline)]
            margin = _compute_margin(float(np.nanvar(resampled)), seed_variances, list(map(len, sides)))
            interval = [difference - margin, difference + margin]
    compared = {"model": group.name, "minus": baseline.name, "score": name}
    return compared | {"difference": difference, "interval": interval, "covers_seeds": covers_seeds}


def _compute_margin(sentence_variance: float, seed_variances: Sequence[float], seed_counts: Sequence[int]) -> float:
    from scipy.special import stdtrit

    variance = sentence_variance + sum(seed_variances)
    uncertainty = sum(part**2 / (count - 1) for part, count in zip(seed_variances, seed_counts, strict=True))
    return float(stdtrit(variance**2 / uncertainty if uncertainty else np.inf, 0.975) * np.sqrt(variance))


def _name_group(names: list[str]) -> str:
    """Return "runs/plan-*" for runs/plan-0 and runs/plan-1."""
    if len(names) == 1:
        return names[0]
    pattern, *others = {re.sub(r"\d+(?=\D*$)", "*", name) for name in names}
    return ", ".join(names) if others else pattern
