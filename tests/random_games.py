"""Games in which agents move, leave and come back at random. Each keeps a ledger of its agents' moves."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Ledger:
    """One sees (a count of the episode's steps, own seat), in a buffer that a turn-based game reuses."""

    metadata, possible_agents = {}, ["a_0", "a_1", "b_0"]

    def __init__(self):
        self.moves, self.buffer = {agent: [] for agent in self.possible_agents}, np.zeros(2, np.float32)

    def observation_space(self, agent):
        return spaces.Box(0, 1e7, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        self.buffer[:] = self.t, self.possible_agents.index(agent)
        return self.buffer

    def begin(self, seed):
        self.rng, self.open = np.random.default_rng(seed), {}
        self.t, self.agents = int(self.rng.integers(1e6)), self.possible_agents[: self.rng.integers(2, 4)]
        self.early = dict.fromkeys(self.possible_agents, 0)

    def move(self, agent, action):
        assert action != self.t % 3
        self.open[agent] = {"observation": self.observe(agent).tolist(), "rewards": self.early[agent]}
        self.early[agent] = 0

    def happen(self):
        """Pays everyone. Returns that, and who is terminated, is truncated and joins."""
        self.t += 1
        paid = {agent: int(self.rng.integers(9)) for agent in self.agents}
        for agent, reward in paid.items():
            if agent in self.open:
                self.open[agent]["rewards"] += reward
            else:
                self.early[agent] += reward
        fate = {agent: self.rng.random() for agent in self.possible_agents}
        ended = {agent: fate[agent] < 0.1 for agent in self.agents}
        cut = {agent: fate[agent] > 0.85 for agent in self.agents}
        return paid, ended, cut, [agent for agent in fate if agent not in self.agents and fate[agent] < 0.3]

    def close_move(self, agent, ended=False, cut=False):
        if agent in self.open:
            ends = {"next observation": self.observe(agent).tolist(), "terminated": ended}
            self.moves[agent].append(self.open.pop(agent) | ends | {"over": ended or cut})
        if ended or cut:
            self.early[agent] = 0

    def info(self):
        return {"action_mask": np.arange(3) != self.t % 3}


class AtOnce(Ledger, ParallelEnv):
    def shown(self, agents):
        return {a: self.observe(a).copy() for a in agents}, {a: self.info() for a in agents}

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return self.shown(self.agents)

    def step(self, actions):
        for agent, action in actions.items():
            self.move(agent, action)
        paid, ended, cut, joiners = self.happen()
        for agent in self.agents:
            self.close_move(agent, ended[agent], cut[agent])
        seen, infos = self.shown(self.agents + joiners)
        self.agents = [agent for agent in self.agents if not (ended[agent] or cut[agent])] + joiners
        return seen, paid, ended, cut, infos


class InTurn(Ledger, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.select()

    def select(self):
        self.infos = {agent: self.info() for agent in self.agents}
        done = [agent for agent in self.agents if self.terminations[agent] or self.truncations[agent]]
        if self.agents:
            self.agent_selection = agent = (
                done[0] if done else self.agents[self.rng.integers(len(self.agents))]
            )
            self.close_move(agent, self.terminations[agent], self.truncations[agent])

    def step(self, action):
        self._cumulative_rewards[agent := self.agent_selection] = 0
        if action is None:
            self.agents.remove(agent)
        else:
            self.move(agent, action)
            self.rewards, self.terminations, self.truncations, joiners = self.happen()
            self._accumulate_rewards()
            for agent in joiners:
                self.agents.append(agent)
                self.terminations[agent] = self.truncations[agent] = False
                self._cumulative_rewards[agent] = 0
        self.select()
