"""Measures what one speculative-decoding step costs, in milliseconds and joules."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speccost.capacity.simulation import Simulation, simulate
    from speccost.planning.cost import Cost, CostModel, Evaluator, Weights
    from speccost.planning.decisions import Reason, Remark
    from speccost.planning.measured import MeasuredModel
    from speccost.planning.predicted import PredictedModel
    from speccost.planning.roofline import RooflineModel
    from speccost.planning.surface import Unmeasured
    from speccost.timing.distribution import Distribution, percentile
    from speccost.timing.phases import PhaseBreakdown
    from speccost.timing.stages import StageTimings
    from speccost.timing.window import StoppingRule, Window

__version__ = "0.2.0"

__all__ = [
    "Cost",
    "CostModel",
    "Distribution",
    "Evaluator",
    "MeasuredModel",
    "PhaseBreakdown",
    "PredictedModel",
    "Reason",
    "Remark",
    "RooflineModel",
    "Simulation",
    "StageTimings",
    "StoppingRule",
    "Unmeasured",
    "Weights",
    "Window",
    "percentile",
    "simulate",
]

# Imported on use, since every job starts by importing this package.
_MODULES = {
    "capacity.simulation": ("Simulation", "simulate"),
    "planning.cost": ("Cost", "CostModel", "Evaluator", "Weights"),
    "planning.decisions": ("Reason", "Remark"),
    "planning.measured": ("MeasuredModel",),
    "planning.predicted": ("PredictedModel",),
    "planning.roofline": ("RooflineModel",),
    "planning.surface": ("Unmeasured",),
    "timing.distribution": ("Distribution", "percentile"),
    "timing.phases": ("PhaseBreakdown",),
    "timing.stages": ("StageTimings",),
    "timing.window": ("StoppingRule", "Window"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
