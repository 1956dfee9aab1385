"""Semi-gradient SARSA(λ) (Rummery and Niranjan, 1994; Sutton and Barto, 2018, chapters 10 and 12)."""

from typing import Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field, PositiveInt, model_validator

from trimtab.algorithms.backlog import BacklogLearner
from trimtab.algorithms.base import Context
from trimtab.algorithms.off_policy import require_fraction
from trimtab.algorithms.on_policy import OnPolicy
from trimtab.collect.actor import Exploration
from trimtab.compute.schedules import Linear, Scheduled, value_at
from trimtab.compute.step import Tensors
from trimtab.envs.rollout import Rollout
from trimtab.errors import TrimtabError
from trimtab.functional.estimators import td_lambda
from trimtab.policies.distributions import Argmax


class SARSA(OnPolicy):
    """Learns the action values of the policy that explores. It takes a Discrete action, with masks."""

    learning_rate: Scheduled = 1e-3
    """Adam's step size: a number or a schedule."""
    rollout_steps: PositiveInt = 16
    """Steps in each environment for each iteration, and so for each update."""
    td_lambda: float = Field(default=0.8, ge=0, le=1)
    """0 is one-step SARSA; 1 uses the rewards up to the rollout's end."""
    exploration: Literal["epsilon_greedy", "boltzmann"] = "epsilon_greedy"
    """Explore with a random action now and then, or by a softmax over the values."""
    epsilon: Scheduled = Linear(1.0, 0.05, 50_000)
    """With epsilon-greedy exploration, the chance of a random legal action."""
    temperature: Scheduled = Linear(1.0, 0.05, 50_000)
    """With Boltzmann exploration, the softmax's temperature, in units of (scaled) return."""

    @model_validator(mode="after")
    def _check_epsilon(self) -> "SARSA":
        require_fraction("epsilon", self.epsilon)
        return self

    def build(self, context: Context) -> "SARSALearner":
        if not isinstance(actions := context.interface.action_space, spaces.Discrete):
            raise TrimtabError(f"SARSA needs a Discrete action space, not {actions}. PPO takes any.")
        return SARSALearner(self, context)


class SARSALearner(BacklogLearner):
    settings: SARSA

    def __init__(self, settings: SARSA, context: Context) -> None:
        super().__init__(settings, context, settings.make_policy(context, discrete=settings.exploration))
        self.level = "epsilon" if settings.exploration == "epsilon_greedy" else "temperature"
        self.step = self.compiled("update", self.update)

    def exploration(self, steps: int) -> Exploration:
        return {"level": value_at(getattr(self.settings, self.level), steps)}

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        settings, level = self.settings, self.exploration(self.steps)["level"]
        self.metrics.log(f"train/{self.level}", level, "last")
        taken = np.take_along_axis(rollout.outputs, rollout.samples.astype(np.int64), -1)[..., 0]
        held = self.hold(rollout, value=taken, final_value=self.final_values(rollout, level))

        # The last row waits for the next rollout, in which its next action is really taken.
        targets = np.zeros_like(held["#reward"])
        targets[:-1] = td_lambda(
            held["#reward"][:-1],
            np.where(held["#truncated"][:-1], held["#final_value"][:-1], held["#value"][1:]),
            held["#terminated"][:-1],
            held["#truncated"][:-1],
            gamma=settings.gamma,
            lam=settings.td_lambda,
        )
        if inputs := self.take(rollout, len(targets) - 1, targets):
            self.record(self.step(inputs | self.scheduled("learning_rate")))

    @torch.no_grad()
    def final_values(self, rollout: Rollout, level: float) -> np.ndarray:
        """[T, N]. No action follows a truncation, so the policy's expected value stands in for its own."""
        values, cut = np.zeros_like(rollout.rewards, np.float32), rollout.truncated
        if cut.any():
            policy, (explorer,) = self.policy.eval(), self.policy.distribution.parts
            assert isinstance(explorer, Argmax)
            finals = {name: torch.from_numpy(rollout.finals[name][cut]) for name in policy.input_spaces}
            q, _ = policy.outputs({name: tensor.to(self.device) for name, tensor in finals.items()})
            values[cut] = (explorer.probabilities(q, q.new_tensor(level)) * q).sum(-1).cpu().numpy()
        return values

    def update(self, inputs: Tensors) -> Tensors:
        batch, q, _ = self.gather(inputs)
        error = q.gather(-1, batch["#sample"].long()).squeeze(-1) - batch["#target"]
        # A row that does not count may hold a masked value, whose square is infinite.
        loss = batch["#weight"].dot(torch.where(batch["#weight"] > 0, error, 0.0).square())
        return {"loss/value": loss, "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"])}
