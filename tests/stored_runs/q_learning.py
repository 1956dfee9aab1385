"""A user's own algorithm, as the manual of 0.1.0 teaches it."""

import gymnasium as gym
import torch

import trimtab as tt


class QLearning(tt.Algorithm):
    default_num_envs = 8

    rollout_steps: int = 8
    """Steps in each environment for each update."""
    epsilon: float = 0.3
    """The chance of a random action."""

    def build(self, context):
        if not isinstance(context.interface.action_space, gym.spaces.Discrete):
            raise tt.TrimtabError("QLearning needs a Discrete action space. PPO takes any.")
        return QLearner(self, context)


class QLearner(tt.Learner):
    def __init__(self, settings, context):
        super().__init__(settings, context, settings.make_policy(context, discrete="epsilon_greedy"))
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def exploration(self, steps):
        return {"level": self.settings.epsilon}

    def learn(self, rollout, start, stop):
        arrays = {
            "#action": rollout.samples,
            "#reward": rollout.rewards.astype("float32"),
            "#goes_on": ~rollout.terminated,  # A truncated episode still has a future.
            "#valid": rollout.valid,
        }
        successors = rollout.successors()
        for name in self.policy.input_spaces:
            arrays |= {name: rollout.inputs[name][:-1], f"#next/{name}": successors[name]}
        batch = {
            name: torch.tensor(array, device=self.device).flatten(0, 1) for name, array in arrays.items()
        }
        self.record(self.step(batch | self.scheduled("learning_rate")))

    def update(self, batch):
        with torch.no_grad():
            next_q, _ = self.policy.outputs(
                {name: batch[f"#next/{name}"] for name in self.policy.input_spaces}
            )
            target = batch["#reward"] + self.settings.gamma * batch["#goes_on"] * next_q.amax(-1)
        q, _ = self.policy.outputs(batch)
        error = q.gather(-1, batch["#action"].long()).squeeze(-1) - target
        loss = torch.where(batch["#valid"], error, 0.0).square().mean()
        return {"loss/value": loss, "train/gradient_norm": self.adam.step(loss, batch["#learning_rate"])}
