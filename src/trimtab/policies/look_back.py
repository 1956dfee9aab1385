"""A policy's transforms that look back, run on arrays over episodes side by side."""

from typing import Any

import numpy as np
import torch

from trimtab.policies.policy import MEMORY, Policy
from trimtab.spaces.layout import Arrays


class LookBack:
    """Each call takes the raw fields of the columns `which`, and returns their inputs."""

    def __init__(self, policy: Policy, size: int) -> None:
        self.policy = policy
        self.past = {name: zeros for name, zeros in policy.initial_state(size).items() if name != MEMORY}

    def start(self, raw: Arrays, which: Any) -> Arrays:
        """At an episode's first observation."""
        for array in self.past.values():
            array[which] = 0
        return self._remember(raw, np.zeros(len(which)), which) if self.past else raw

    def advance(self, raw: Arrays, samples: np.ndarray, rewards: np.ndarray, which: Any = ...) -> Arrays:
        """At the observation that these actions and rewards led to."""
        encoded = self.policy.distribution.encode(torch.from_numpy(samples).to(self.policy.device))
        self.past["#action"][which] = encoded.cpu().numpy()
        return self._remember(raw, rewards, which)

    def _remember(self, raw: Arrays, rewards: np.ndarray, which: Any) -> Arrays:
        numeric = {name: torch.from_numpy(array) for name, array in raw.items() if array.dtype != object}
        past = {name: torch.from_numpy(array[which]) for name, array in self.past.items()}
        fields, present = self.policy.transforms.remember(numeric, past, torch.from_numpy(rewards).float())
        for name, tensor in present.items():
            self.past[name][which] = tensor.numpy()
        return raw | {name: tensor.numpy() for name, tensor in fields.items()}
