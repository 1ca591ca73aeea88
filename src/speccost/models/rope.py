"""Rotary position tables. Pair i of a head turns by position * theta^(-2i / head_dim).

Every scaling scheme slows some pairs by `factor`; they differ in which pairs.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from speccost.core.errors import Refusal

# Each scheme's own keys. Dynamic scaling starts past the model's limit, where the engine never goes.
KEYS = {
    "default": set(),
    "dynamic": {"factor"},
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor"},
}
COMMON_KEYS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings"}
# Values that change nothing. attn_factor is harmless at any, since transformers does not read it.
HARMLESS = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1, "truncate": True}


@dataclass(frozen=True)
class Rope:
    scheme: str
    theta: float
    factor: float
    trained: int  # positions seen in training, before scaling
    low_turns: float
    high_turns: float

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        scheme = given.get("rope_type") or given.get("type") or "default"
        if scheme not in KEYS:
            raise Refusal(f"RoPE scaling {scheme!r} is not supported; the engine knows {', '.join(KEYS)}")
        harmless = {key for key, value in given.items() if value is None or HARMLESS.get(key) == value}
        if odd := (given.keys() - COMMON_KEYS - harmless - {"attn_factor"}) ^ KEYS[scheme]:
            raise Refusal(
                f"RoPE scaling {scheme!r} has keys that are missing or unsupported: {', '.join(sorted(odd))}"
            )
        return cls(
            scheme=scheme,
            theta=float(given.get("rope_theta") or config.get("rope_theta") or 10000),
            factor=float(given.get("factor", 1)),
            trained=given.get("original_max_position_embeddings") or config["max_position_embeddings"],
            low_turns=given.get("low_freq_factor", 1),
            high_turns=given.get("high_freq_factor", 32),
        )

    def table(self, head_dim: int, positions: int) -> NDArray[np.float32]:
        """Return one row for each position, with the cosines of its pairs and then their sines."""
        pair = np.arange(head_dim // 2)
        speed = self.theta ** (-2 * pair / head_dim)
        slowed: Any = float(self.scheme == "linear")
        gain = 1.0
        if self.scheme == "llama3":
            turns = self.trained * speed / math.tau
            slowed = np.interp(turns, [self.low_turns, self.high_turns], [1, 0])
        elif self.scheme == "yarn":
            first, last = (
                head_dim / 2 * math.log(self.trained / (turns * math.tau), self.theta)
                for turns in (self.high_turns, self.low_turns)
            )
            slowed = np.interp(pair, [max(math.floor(first), 0), min(math.ceil(last), head_dim - 1)], [0, 1])
            gain += 0.1 * math.log(max(self.factor, 1))
        angle = np.outer(np.arange(positions), speed * (1 - slowed + slowed / self.factor))
        return np.asarray(gain * np.hstack([np.cos(angle), np.sin(angle)]), np.float32)
