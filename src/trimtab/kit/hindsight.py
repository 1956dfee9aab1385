"""What connects hindsight replay to a run: its settings, its environment, and its policy's statistics."""

from typing import Any

import numpy as np
import torch

from trimtab.errors import TrimtabError, notify
from trimtab.kit.learner import Learner, Part
from trimtab.replay.hindsight import ACHIEVED, DESIRED, HindsightStore, judge_of
from trimtab.spaces.batches import bounds


class Hindsight(Part):
    follows = ("hindsight", "hindsight_share")

    def __init__(self, learner: Learner, store: HindsightStore) -> None:
        super().__init__(learner)
        policy, env, self.store, self.doubted = learner.policy, learner.context.env, store, False
        goals: Any = [store.ring.frames.get(name) for name in (ACHIEVED, DESIRED)]
        if any(goal is None for goal in goals) or goals[0].shape != goals[1].shape:
            raise TrimtabError(
                f"hindsight needs a Dict observation whose '{ACHIEVED}' and '{DESIRED}' are arrays of one "
                f"shape, but the observation space is {policy.observation_space}."
            )
        if policy.transforms.find("PreviousReward"):
            raise TrimtabError("With hindsight, PreviousReward would show the reward for another goal.")
        goal = np.clip(0, *bounds(policy.observation_space[ACHIEVED])).astype(goals[0].dtype)  # type: ignore[index]
        reward, store.terminated = (
            judge_of(env, f"compute_{name}", goal) for name in ("reward", "terminated")
        )
        if reward is None:
            raise TrimtabError(
                "hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), to "
                "reward a step for another goal. This environment has none."
            )
        store.reward = reward
        self.follow_settings()

    def follow_settings(self) -> None:
        settings = self.learner.settings
        self.store.strategy = settings.hindsight
        self.store.share = settings.hindsight_share if settings.hindsight else 0.0

    def end(self) -> None:
        learner, transforms = self.learner, self.learner.policy.transforms
        if not self.doubted and (rewards := self.store.misjudged(learner.settings.rollout_steps)):
            self.doubted = True
            notify(
                f"The environment paid {rewards[0]:g} for a step that its compute_reward gives "
                f"{rewards[1]:g}. Hindsight's goals get the latter, so a wrapper that changes rewards or "
                "goals must change compute_reward too."
            )
        if transforms.stateful and len(self.store.ring):  # The real goals may never vary as hindsight's do.
            self.store.sample(learner.rng, drawn := self.store.ring.allocate(learner.settings.batch_size))
            inputs = {name: torch.from_numpy(a).to(learner.device) for name, a in drawn.observations.items()}
            transforms.merge(transforms.eval().summarize(inputs))
