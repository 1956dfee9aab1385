"""Games that PettingZoo lacks, and exact judges of a policy, for agents.py."""

import functools
import itertools

import gymnasium as gym
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

# In Kuhn poker, 0 passes or folds, and 1 bets or calls.
OPEN = [(), (0,), (1,), (0, 1)]


def kuhn_payoff(cards, moves):
    """The first player's."""
    if moves[-2:] == (1, 0):
        return 1 if len(moves) == 2 else -1
    return (1 + moves[-1]) * (1 if cards[0] > cards[1] else -1)


class Kuhn(AECEnv):
    metadata, possible_agents = {}, ["player_0", "player_1"]

    def observation_space(self, agent):
        return gym.spaces.Discrete(3 * len(OPEN))

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = self.possible_agents[:], "player_0"
        self.cards, self.moves = np.random.default_rng(seed).permutation(3), ()
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return int(self.cards[int(agent[-1])]) + 3 * (OPEN.index(self.moves) if self.moves in OPEN else 0)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += (action,)
        self.agent_selection = self.agents[len(self.moves) % 2]
        if self.moves not in OPEN:
            won = kuhn_payoff(self.cards, self.moves)
            self.rewards = {"player_0": won, "player_1": -won}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(chances):
    """What a best response earns, as the mean over both seats. `chances` is [observation, action]."""

    def value(cards, moves, seat, plan):
        if moves not in OPEN:
            return kuhn_payoff(cards, moves) * (1 - 2 * seat)
        if len(moves) % 2 == seat:
            return value(cards, (*moves, plan[OPEN.index(moves)]), seat, plan)
        odds = chances[cards[1 - seat] + 3 * OPEN.index(moves)]
        return sum(odds[a] * value(cards, (*moves, a), seat, plan) for a in (0, 1))

    deals, plans = list(itertools.permutations(range(3), 2)), list(itertools.product((0, 1), repeat=4))
    best = (
        max(sum(value(cards, (), seat, plan) for cards in deals if cards[seat] == card) for plan in plans)
        for seat in (0, 1)
        for card in range(3)
    )
    return float(sum(best)) / len(deals) / 2


LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def _worth(own, other):
    """Of a tic-tac-toe position, for the player to move."""
    if any(other.issuperset(line) for line in LINES):
        return -1
    return max((-_worth(other, own | {cell}) for cell in set(range(9)) - own - other), default=0)


def perfect_tic_tac_toe(observation, rng):
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., i]).tolist()) for i in (0, 1))
    worth = {c: -_worth(other, own | {c}) for c in np.flatnonzero(observation["action_mask"]).tolist()}
    return rng.choice([cell for cell in worth if worth[cell] == max(worth.values())])


class Foraging(ParallelEnv):
    """Level-based foraging, in which each agent is paid the team's reward."""

    metadata, possible_agents = {}, ["agent_0", "agent_1"]

    def __init__(self):
        self.inner = gym.make("lbforaging:Foraging-8x8-2p-2f-coop-v3", disable_env_checker=True)

    def observation_space(self, agent):
        return self.inner.observation_space[0]

    def action_space(self, agent):
        return self.inner.action_space[0]

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict(zip(self.agents, self.inner.reset(seed=seed)[0], strict=True)), {}

    def step(self, actions):
        seen, rewards, ended, cut, _ = self.inner.step([actions[agent] for agent in self.agents])
        eaten = not self.inner.unwrapped.field.any()  # It calls its time limit a termination.
        self.agents = [] if ended or cut else self.agents
        shared = (dict.fromkeys(self.possible_agents, x) for x in (sum(rewards), eaten, ended or cut, {}))
        return dict(zip(self.possible_agents, seen, strict=True)), *shared
