"""Measures what one speculative-decoding step costs, in milliseconds and joules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from speccost.planning.cost import Cost, CostModel, Evaluator, Weights
from speccost.timing.distribution import Distribution, percentile
from speccost.timing.phases import PhaseBreakdown
from speccost.timing.stages import StageTimings
from speccost.timing.window import StoppingRule, Window

if TYPE_CHECKING:
    from speccost.planning.decisions import Reason, Remark
    from speccost.planning.measured import MeasuredModel
    from speccost.planning.roofline import RooflineModel

__version__ = "0.1.0"

# These bring in Polars, which a measurement's start-up should not pay for.
_ON_USE = {
    "MeasuredModel": "measured",
    "RooflineModel": "roofline",
    "Reason": "decisions",
    "Remark": "decisions",
}

__all__ = [
    "Cost",
    "CostModel",
    "Distribution",
    "Evaluator",
    "MeasuredModel",
    "PhaseBreakdown",
    "Reason",
    "Remark",
    "RooflineModel",
    "StageTimings",
    "StoppingRule",
    "Weights",
    "Window",
    "percentile",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"speccost.planning.{_ON_USE[name]}"), name)
