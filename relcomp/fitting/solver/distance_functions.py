"""The calibration distance functions of Deville and Särndal (1992).

A record's weight is its starting weight times F(u), where u is its linear predictor and F depends
on the distance.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from relcomp.arrays import FloatArray


@dataclass(frozen=True)
class CalibrationCurve(ABC):
    """A function F between the bounds `low` and `high`, with F(0) = 1 if they allow it."""

    low: float
    high: float

    @property
    def is_exponential(self) -> bool:
        """Whether F equals its derivative and its antiderivative."""
        return False

    @abstractmethod
    def write_ratios(self, predictors: FloatArray, ratios: FloatArray) -> None:
        """Write F at `predictors` into `ratios`."""

    @abstractmethod
    def compute_predictors(self, ratios: FloatArray) -> FloatArray:
        """Return the inverse of F at `ratios`, which are within the bounds. It may be infinite."""

    @abstractmethod
    def compute_slopes(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        """Return the derivative of F, whose values at `predictors` are `ratios`."""

    @abstractmethod
    def compute_integrals(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        """Return an antiderivative of F, whose values at `predictors` are `ratios`."""


class _RakingCurve(CalibrationCurve):
    @property
    @override
    def is_exponential(self) -> bool:
        return (self.low, self.high) == (0, math.inf)

    @override
    def write_ratios(self, predictors: FloatArray, ratios: FloatArray) -> None:
        np.exp(predictors, out=ratios)
        if not self.is_exponential:
            ratios.clip(self.low, self.high, out=ratios)

    @override
    def compute_slopes(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        return np.asarray(ratios * (self._clip_predictors(predictors) == predictors))

    @override
    def compute_integrals(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        return ratios * (1 + predictors - self._clip_predictors(predictors))

    @override
    def compute_predictors(self, ratios: FloatArray) -> FloatArray:
        return np.log(ratios)

    def _clip_predictors(self, predictors: FloatArray) -> FloatArray:
        return predictors.clip(math.log(self.low) if self.low else -math.inf, math.log(self.high))


class _LinearCurve(CalibrationCurve):
    @override
    def write_ratios(self, predictors: FloatArray, ratios: FloatArray) -> None:
        (1 + predictors).clip(self.low, self.high, out=ratios)

    @override
    def compute_slopes(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        return np.asarray(ratios == 1 + predictors, float)

    @override
    def compute_integrals(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        return ratios * predictors - (ratios - 1) ** 2 / 2

    @override
    def compute_predictors(self, ratios: FloatArray) -> FloatArray:
        return ratios - 1


class _LogitCurve(CalibrationCurve):
    @property
    def _width(self) -> float:
        return self.high - self.low

    @property
    def _rate(self) -> float:
        return self._width / ((1 - self.low) * (self.high - 1))

    def _compute_log_odds(self, predictors: FloatArray) -> FloatArray:
        return self._rate * predictors + math.log((1 - self.low) / (self.high - 1))

    @override
    def write_ratios(self, predictors: FloatArray, ratios: FloatArray) -> None:
        odds_against = np.exp(-self._compute_log_odds(predictors))
        (self.low + self._width / (1 + odds_against)).clip(max=self.high, out=ratios)

    @override
    def compute_slopes(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        return self._rate / self._width * (ratios - self.low) * (self.high - ratios)

    @override
    def compute_integrals(self, predictors: FloatArray, ratios: FloatArray) -> FloatArray:
        # The larger of the sigmoid and its complement gives the softplus without cancellation.
        larger_shares = np.maximum(ratios - self.low, self.high - ratios) / self._width
        softplus = np.maximum(self._compute_log_odds(predictors), 0) - np.log(larger_shares)
        return np.asarray(self.low * predictors + self._width / self._rate * softplus)

    @override
    def compute_predictors(self, ratios: FloatArray) -> FloatArray:
        log_odds = np.log((ratios - self.low) / (self.high - ratios))
        return (log_odds - self._compute_log_odds(np.zeros(1))) / self._rate


CALIBRATION_METHODS: dict[str, type[CalibrationCurve]] = {
    "raking": _RakingCurve,
    "linear": _LinearCurve,
    "logit": _LogitCurve,
}
