"""One order traded step by step, and how an agent sees it, steers it and is rewarded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from trimtab.execution.market import SIDES, Order
from trimtab.execution.rules import Rules

BP = 1e4
# An action picks one of these multiples of the even pace: what remains over the steps that remain.
PACES = (0.0, 0.25, 0.4, 0.5, 0.6, 0.7, 0.8, 1.0, 1.25, 1.5, 2.0, 3.0)


@dataclass(slots=True)
class OrderState:
    """What is known between steps. The order's future prices and volumes are not in here."""

    quantity: float
    adv: float
    steps: int
    remaining: float
    fills: list[float] = field(default_factory=list)
    volumes: list[float] = field(default_factory=list)
    # What the last step cost, in bp of the order.
    impact_bp: float = 0.0
    fee_bp: float = 0.0
    unfilled_bp: float = 0.0


class OrderSimulator:
    """The action is the quantity to ask for. The last step asks for all that remains."""

    def __init__(self, order: Order, rules: Rules, log: Callable[..., None] | None = None) -> None:
        self.order, self.rules, self.log = order, rules, log
        self.state = OrderState(order.quantity, order.adv, len(order.prices), order.quantity)
        self.done = False
        self.result: dict[str, float] = {}
        self._impact_bp = 0.0

    def step(self, asked: float) -> None:
        order, rules, state = self.order, self.rules, self.state
        now = len(state.fills)
        volume = order.volumes[now]
        self.done = now == state.steps - 1
        fill = state.remaining if self.done else min(max(asked, 0.0), state.remaining)
        if rules.volume_cap is not None:
            fill = min(fill, rules.volume_cap * volume)
        state.remaining -= fill
        state.fills.append(fill)
        state.volumes.append(volume)
        part = fill / order.quantity
        state.impact_bp = (
            part * rules.impact_bp * math.sqrt(fill / max(volume, rules.volume_floor * order.adv))
        )
        state.fee_bp = part * rules.fee_bp
        self._impact_bp += state.impact_bp
        if self.done:
            self._settle()

    def _settle(self) -> None:
        order, rules, state = self.order, self.rules, self.state
        unfilled = state.remaining / order.quantity
        filled = 1 - unfilled
        # Under a cap, another share costs at most 1.5 × impact_bp. Charge more, and not filling never pays.
        state.unfilled_bp = unfilled * (1.5 * rules.impact_bp + rules.fee_bp + rules.unfilled_bp)
        twap = sum(order.prices) / state.steps
        below_twap = sum(fill * (twap - price) for fill, price in zip(state.fills, order.prices, strict=True))
        timing_bp = SIDES[order.side] * BP * below_twap / (twap * order.quantity)
        self.result = {
            "cost_bp": self._impact_bp + filled * rules.fee_bp + state.unfilled_bp,
            "price_advantage_bp": (timing_bp - self._impact_bp) / filled if filled else 0.0,
            "fill_rate": filled,
        }
        if self.log:
            for key, value in self.result.items():
                self.log(key, value, "last")


class OrderObservation:
    """Which step is next, how far the order has come, and how busy the market has been."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (steps + 5,), np.float32)

    def __call__(self, state: OrderState) -> np.ndarray:
        now = len(state.fills)
        observation = np.zeros(self.steps + 5, np.float32)
        if now < self.steps:
            observation[now] = 1.0
        observation[-5] = state.remaining / state.quantity
        if now:
            usual = state.adv / self.steps
            recent = state.volumes[-3:]
            observation[-4] = math.log(0.05 + sum(state.volumes) / (now * usual))
            observation[-3] = math.log(0.05 + sum(recent) / (len(recent) * usual))
            observation[-2] = math.log(0.05 + recent[-1] / usual)
        observation[-1] = now / state.steps
        return observation


class Pace:
    """Always choosing 1.0 is TWAP."""

    def __init__(self) -> None:
        self.action_space = gym.spaces.Discrete(len(PACES))

    def __call__(self, state: OrderState, action: Any) -> float:
        return PACES[action] * state.remaining / (state.steps - len(state.fills))


def follow(order: Order, rules: Rules, weights: Sequence[float]) -> OrderSimulator:
    """Trade in proportion to fixed weights, spreading what a cap holds back over the steps that remain."""
    simulator = OrderSimulator(order, rules)
    weights = weights[: len(order.prices)]
    for now, weight in enumerate(weights):
        simulator.step(simulator.state.remaining * weight / sum(weights[now:]) if weight else 0.0)
    return simulator
