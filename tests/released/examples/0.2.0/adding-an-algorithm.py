import torch

import trimtab as tt
from trimtab import kit


class SoftQ(kit.OffPolicy):
    temperature: kit.Scheduled = 0.05
    """How soft the maximum over actions is, in units of return."""

    def build(self, context):
        self.require_actions(context, discrete=True)
        return SoftQLearner(self, context)


class SoftQLearner(tt.Learner):
    def __init__(self, settings, context):
        super().__init__(settings, context, settings.make_policy(context, discrete="boltzmann"))
        self.replay = kit.Replay(self)
        self.target = kit.Target(self.policy.network)
        self.adam = self.optimizer(self.policy, "policy")
        self.step = self.compiled("update", self.update)

    def exploration(self, steps):
        return {"level": self.settings.at("temperature", steps)}

    def learn(self, rollout, start, stop):
        for _, batch in self.replay.batches(rollout, start, stop):
            self.record(self.step(batch))

    def update(self, batch):
        policy, temperature = self.policy, self.floats.temperature
        with torch.no_grad():
            next_q = policy.masked(self.target(policy.transforms(batch.next_inputs))[0], batch.next_inputs)
            next_values = temperature * (next_q / temperature).logsumexp(-1)
        q = policy.outputs(batch.inputs)[0].gather(-1, batch.sample.long()).squeeze(-1)
        errors = kit.td_error(q, batch.reward, batch.discount, next_values)
        self.replay.prioritize(errors)
        loss = batch.mean(errors.square())
        norm = self.adam.step(loss)
        self.target.follow(self.floats.tau)
        return {"loss/value": loss, "train/gradient_norm": norm}


import gymnasium as gym


def lake():
    return gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], is_slippery=False)


for steps in (1_400, 2_000):
    algorithm = SoftQ(gamma=0.9, temperature=0.02, tau=0.05, hidden=[32], batch_size=32, learning_rate=3e-3)
    with tt.Trainer(lake, algorithm, run_dir="runs/lake", resume=True, compile="off") as trainer:
        trainer.fit(steps)

assert tt.evaluate(tt.load_policy("runs/lake"), lake).mean_return == 1
