"""A data set as one policy would have met it, ready to be sampled."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from trimtab.envs.masks import MASK, mask_from_observation, stuck
from trimtab.errors import TrimtabError, notify
from trimtab.policies.distributions import MASKED
from trimtab.policies.joint import ActionDistribution
from trimtab.policies.policy import Policy
from trimtab.replay.datasets import Dataset

CHUNK = 4096


class Recorded:
    """`inputs` are the policy's, a row for each observation; `samples` are its form of each step's action."""

    def __init__(self, dataset: Dataset, policy: Policy) -> None:
        self.dataset, self.policy = dataset, policy
        self.rows = torch.from_numpy(dataset.rows)
        self.samples = policy.from_actions(self._actions()).cpu()
        observations = {name: array for name, array in dataset.observations.items() if name != MASK}
        # A tensor cannot share a read-only or reversed array.
        self.inputs = {
            name: torch.from_numpy(np.require(a, None, ["C", "W"])) for name, a in observations.items()
        }
        if policy.transforms.history:
            self.inputs = self._looking_back()
        if policy.mask_source:
            self.inputs[MASK] = self._masks()

    def _actions(self) -> dict[str, Tensor]:
        actions = dict(self.dataset.actions)
        for name, leaf in self.policy.actions.leaves.items():
            if isinstance(leaf.space, spaces.Box):
                clipped = actions[name].clip(leaf.space.low, leaf.space.high)
                if outside := np.count_nonzero(~np.isclose(clipped, actions[name])):
                    notify(
                        f"{outside:,} of the data set's {clipped.size:,} action values lie outside "
                        f"{leaf.space}, and are clipped to it."
                    )
                actions[name] = clipped
        return {
            name: torch.tensor(array.copy(), device=self.policy.device) for name, array in actions.items()
        }

    def _looking_back(self) -> dict[str, Tensor]:
        """Apply the transforms that have a memory, to all episodes side by side."""
        dataset, policy = self.dataset, self.policy
        if not dataset.ordered:
            raise TrimtabError(
                f"{type(policy.transforms.history[0]).__name__} needs episodes in order, but some of the "
                "data set's next_observations differ from the next row, though no episode ends there."
            )
        ends = torch.from_numpy(np.flatnonzero(dataset.last) + 1)
        starts = torch.cat([ends.new_zeros(1), ends[:-1]])
        lengths, first_rows = ends - starts, self.rows[starts]
        actions = policy.distribution.encode(self.samples.to(policy.device)).cpu()
        if dataset.rewards is None and policy.transforms.find("PreviousReward"):
            raise TrimtabError("PreviousReward needs a data set with 'rewards'.")
        rewards = torch.zeros(len(actions)) if dataset.rewards is None else torch.from_numpy(dataset.rewards)

        past = {name: torch.from_numpy(zeros) for name, zeros in policy.initial_state(len(ends)).items()}
        inputs = {
            name: torch.from_numpy(np.zeros((len(actions) + len(ends), *(space.shape or ())), space.dtype))
            for name, space in policy.transforms.stored_spaces.items()
        }
        for t in range(int(lengths.max()) + 1):
            going = lengths >= t
            starts, lengths, first_rows = starts[going], lengths[going], first_rows[going]
            past = {name: value[going] for name, value in past.items()}
            if t:
                past["#action"] = actions[starts + t - 1]
            raw = {name: value[first_rows + t] for name, value in self.inputs.items()}
            fields, present = policy.transforms.remember(raw, past, rewards[starts + max(t - 1, 0)])
            past |= present
            for name, value in fields.items():
                inputs[name].numpy()[first_rows.numpy() + t] = value.numpy()  # PyTorch lacks some dtypes.
        return inputs

    def _masks(self) -> Tensor:
        dataset, policy = self.dataset, self.policy
        size, choices = policy.distribution.mask_size, policy.distribution.choice_sizes()
        if policy.mask_source == "observation":
            masks = mask_from_observation(policy.observations, dataset.observations, 1)
        elif MASK in dataset.observations:
            masks = dataset.observations[MASK].copy()
        else:
            notify("The environment masks actions, but the data set has no masks: all count as legal in it.")
            masks = np.ones((len(dataset.last) + dataset.last.sum(), size), np.bool_)
        if masks.shape[1] != size:
            raise TrimtabError(f"The data set's masks have {masks.shape[1]} entries, for {size} choices.")

        plain = ActionDistribution(policy.transforms.action_spaces)
        for start in range(0, len(self.rows), CHUNK):
            steps = slice(start, start + CHUNK)
            samples, legal = self.samples[steps], torch.from_numpy(masks)[self.rows[steps]]
            outputs = plain.masked(torch.zeros(len(samples), plain.output_size), legal)
            illegal = (plain.log_prob(outputs, samples) <= MASKED / 2).numpy() | stuck(legal.numpy(), choices)
            if illegal.any():
                raise TrimtabError(f"The data set's action in row {start + illegal.argmax()} is masked out.")
        masks[stuck(masks, choices)] = True  # After an episode's end, no action need be legal.
        return torch.from_numpy(masks)

    def fit_statistics(self) -> None:
        """Show every step's observation to the transforms that keep statistics."""
        transforms = self.policy.transforms.eval()
        for rows in self.rows.split(CHUNK) if transforms.stateful else ():
            chunk = {name: value[rows].to(self.policy.device) for name, value in self.inputs.items()}
            transforms.merge(transforms.summarize(chunk))
