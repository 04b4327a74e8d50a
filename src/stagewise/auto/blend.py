"""Blending: the weights that best combine several models' validation scores, and the combined ensemble."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from stagewise.auto.candidates import Candidate
from stagewise.model.probabilities import expand_logits
from stagewise.model.terms import Term
from stagewise.runtime.span import Floats

_MAX_SCORES = 1 << 18  # a few weights need no larger sample
_PRIOR_STRENGTH = 2.0  # of the penalty on unequal contributions, in rows' log-likelihoods


class Blend(NamedTuple):
    """Scores are ``baseline_factor`` times the baseline, plus each model's terms times its weight."""

    baseline_factor: float
    weights: Floats
    contributions: Floats  # each model's fraction of the scores' standard deviation
    loss: float  # log-loss, or mean squared error


class BlendComponent(NamedTuple):
    """A selected candidate, the rounds of each fit that it averages, and its entries in the `Blend`."""

    candidate: Candidate
    fits: list[list[list[Term]]]
    weight: float
    contribution: float


def fit_blend(
    model_scores: Sequence[Floats], baseline: Floats, y: Any, weights: Floats, n_classes: int
) -> Blend:
    """Fit non-negative weights to ``model_scores``, which exclude the baseline, each (n_rows, n_scores)."""
    sample = slice(None, None, -(-model_scores[0].size // _MAX_SCORES))
    y, weights = y[sample], weights[sample] / weights[sample].sum()
    n_models, effective_rows = len(model_scores), 1 / (weights @ weights)
    stacked = np.array([scores[sample] for scores in model_scores])
    if n_classes > 2:
        stacked -= stacked.mean(axis=2, keepdims=True)
    deviations = np.sqrt((stacked**2).mean(axis=2) @ weights)
    deviations[deviations == 0] = 1.0
    standardized = (stacked / deviations[:, None, None]).reshape(n_models, -1)
    if n_classes:
        # As in Platt (1999), label smoothing keeps the weights finite when every row is classified correctly.
        smoothing, target_scale = 1 / (effective_rows + 2), 1.0
        targets = np.where(
            y[:, None] == np.arange(n_classes), 1 - smoothing, smoothing / max(n_classes - 1, 1)
        )
    else:
        target_scale = float(np.sqrt(weights @ (y - baseline) ** 2)) or 1.0
        targets = (y - baseline)[:, None] / target_scale

    def compute_loss(point: Floats) -> tuple[float, Floats]:
        """Return the loss and its gradient at ``point``: the baseline's factor, then the models' weights."""
        scores = np.einsum("m,ms->s", point[1:], standardized).reshape(len(y), -1)
        if n_classes:
            log_probabilities = log_softmax(expand_logits(scores + point[0] * baseline, n_classes), axis=1)
            loss = -weights @ (targets * log_probabilities).sum(axis=1)
            gradients = (np.exp(log_probabilities) - targets)[:, -scores.shape[1] :]
        else:
            loss, gradients = weights @ (scores - targets)[:, 0] ** 2, 2 * (scores - targets)
        gradients *= weights[:, None]
        baseline_gradient = gradients.sum(axis=0) @ baseline if n_classes else 0.0
        return float(loss), np.append(
            baseline_gradient, np.einsum("ms,s->m", standardized, gradients.ravel())
        )

    def compute_objective(point: Floats) -> tuple[float, Floats]:
        (loss, gradient), total = compute_loss(point), point[1:].sum() + 1e-9
        offsets = np.append(point[0] - 1, point[1:] / total - 1 / n_models)
        weight_gradient = (offsets[1:] - offsets[1:] @ point[1:] / total) / total
        penalty = _PRIOR_STRENGTH / effective_rows * (1.0 if n_classes else 2 * loss)
        return float(loss + penalty * offsets @ offsets), gradient + 2 * penalty * np.append(
            offsets[0], weight_gradient
        )

    start = np.append(1.0, np.full(n_models, 1 / n_models))
    point = minimize(compute_objective, start, jac=True, bounds=[(0, 1e3)] * len(start), tol=1e-6).x
    contributions = point[1:] / (point[1:].sum() or 1.0)
    loss = compute_loss(point)[0] * target_scale**2
    return Blend(point[0], point[1:] * target_scale / deviations, contributions, loss)


def merge_rounds(components: Sequence[BlendComponent]) -> list[list[Term]]:
    """Scale each fit's terms, and distribute them evenly over the rounds of the longest fit.

    The first rounds then hold the start of every fit, so a truncated blend is a usable model.
    """
    n_rounds = max(len(fit) for component in components for fit in component.fits)
    merged: list[list[Term]] = [[] for _ in range(n_rounds)]
    for component_index, (_, fits, weight, contribution) in enumerate(components):
        for fit in filter(None, fits):
            _normalize_gains([term for terms in fit for term in terms], contribution / len(fits))
            for round_index, terms in enumerate(fit):
                for term in terms:
                    term.step, term.learner = term.step * weight / len(fits), component_index
                merged[round_index * n_rounds // len(fit)] += terms
    return merged


def _normalize_gains(terms: list[Any], target_sum: float) -> None:
    """Scale the trees' split gains to ``target_sum``, since each algorithm has its own unit of gain."""
    scales = [1 / term.member.nodes["weight"][0] if term.link == "vote" else 1.0 for term in terms]
    gains = [term.member.nodes["gain"] for term in terms]
    total = math.fsum(scale * gain.sum() for scale, gain in zip(scales, gains, strict=True))
    for scale, gain in zip(scales, gains, strict=True):
        gain *= scale / (total or 1.0) * target_sum
