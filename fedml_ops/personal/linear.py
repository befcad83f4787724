"""Fits a linear head exactly, with a penalty on its distance from given weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedml_ops.model.corpus import Rows
from fedml_ops.model.engines.encoder import Loss
from fedml_ops.model.head import BIAS_INPUT

PENALTIES = tuple(3.0**-step for step in range(-2, 7))
"""On the squared distance, beside the sum of the units' losses. The strongest is first."""
_ON_THE_BIAS, _ON_THE_TRUST = 0.1, 3.0
"""They keep a fit finite where a site lacks a class, or has few records."""
_CURVATURE = 0.05
"""About that of a record's loss. It only speeds the fit up."""
_MOST_STEPS, _TOLERANCE, _CLEARLY_WORSE = 60, 1e-4, 0.002


@dataclass(frozen=True)
class Fit:
    """The head is `trust` times the given one, with a change and a further bias."""

    trust: Tensor
    change: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Validated:
    """A penalty, with the loss and the logits of the held-out rows, and one fold's fit."""

    loss: float
    penalty: float
    fit: Fit
    logits: Tensor


class LinearProblem:
    """`inputs` are those of a centred head, and `shares` divide a unit's weight among its rows.

    It works along the inputs' principal axes, where few steps reach the minimum.
    """

    def __init__(
        self, inputs: Tensor, labels: Tensor, shares: Tensor, given: Tensor, loss: Loss
    ) -> None:
        self._labels, self._shares, self._given, self._loss = labels, shares, given, loss
        self._mean = inputs[:, :-1].mean(0)
        features = inputs[:, :-1] - self._mean
        self._axes, self._variances = _principal_axes(features)
        self._features = features @ self._axes
        logits = inputs @ given.T
        self._usual, self._logits = logits.mean(0), logits - logits.mean(0)

    def cross_validated(self, folds: Sequence[tuple[Rows, Rows]]) -> Validated:
        """Weakens the penalty for as long as the loss on the folds' held-out rows falls."""
        held_out = np.concatenate([rows for _, rows in folds])
        labels, shares = self._labels[held_out], self._shares[held_out]
        fits, tried = [self._start()] * len(folds), list[Validated]()
        for penalty in PENALTIES:
            fits = [
                self.fit(rows, penalty, fit) for (rows, _), fit in zip(folds, fits, strict=True)
            ]
            each = zip(fits, folds, strict=True)
            logits = torch.cat([self._answers(fit, self._features[r], r) for fit, (_, r) in each])
            loss = float(shares @ self._loss.losses(logits, labels))
            tried.append(Validated(loss, penalty, fits[0], logits))
            if loss > (1 + _CLEARLY_WORSE) * min(one.loss for one in tried):
                break
        return min(tried, key=lambda one: one.loss)

    def fit(self, rows: Rows, penalty: float, start: Fit) -> Fit:
        features, labels, shares = self._features[rows], self._labels[rows], self._shares[rows]
        units, curvature = float(shares.sum()), _CURVATURE * float(shares.sum())
        scales = (
            (curvature * self._logits.square().sum(1).mean() + _ON_THE_TRUST).rsqrt(),
            (curvature * self._variances + penalty).rsqrt()[:, None],
            torch.tensor(curvature + _ON_THE_BIAS).rsqrt(),
        )
        parts = start.trust, start.change, start.bias
        free = [(part / scale).requires_grad_() for part, scale in zip(parts, scales, strict=True)]
        optimizer = torch.optim.LBFGS(
            free,
            max_iter=_MOST_STEPS,
            tolerance_change=_TOLERANCE * units,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def current() -> Fit:
            return Fit(*(part * scale for part, scale in zip(free, scales, strict=True)))

        def objective() -> Tensor:
            optimizer.zero_grad()
            fit = current()
            total = shares @ self._loss.losses(self._answers(fit, features, rows), labels)
            total += penalty / 2 * fit.change.square().sum()
            total += _ON_THE_BIAS / 2 * fit.bias.square().sum()
            total += _ON_THE_TRUST / 2 * (fit.trust - 1).square()
            total.backward()
            return total.detach()

        optimizer.step(objective)
        with torch.no_grad():
            return current()

    def weight(self, fit: Fit) -> Tensor:
        """In the form of the given one."""
        change = (self._axes @ fit.change).T
        bias = fit.bias + (1 - fit.trust) * self._usual - change @ self._mean
        return fit.trust * self._given + torch.cat([change, bias[:, None] / BIAS_INPUT], 1)

    def _start(self) -> Fit:
        change = self._given.new_zeros(self._axes.shape[1], len(self._given))
        return Fit(change.new_ones(()), change, change.new_zeros(len(self._given)))

    def _answers(self, fit: Fit, features: Tensor, rows: Rows) -> Tensor:
        return fit.trust * self._logits[rows] + features @ fit.change + self._usual + fit.bias


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """As columns, and the variance along each. The smaller Gram matrix gives them."""
    is_wide = len(features) < features.shape[1]
    squares, vectors = torch.linalg.eigh(
        features @ features.T if is_wide else features.T @ features
    )
    kept = squares > 1e-6 * squares.max().clamp(min=1e-6)
    squares, vectors = squares[kept], vectors[:, kept]
    return features.T @ vectors * squares.rsqrt() if is_wide else vectors, squares / len(features)
