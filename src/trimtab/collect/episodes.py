"""Playing whole episodes for evaluation. An episode's result depends on its number alone."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import VectorEnv

from trimtab.envs.interface import Interface, Reader, episode_seed, reset, unpack_step
from trimtab.envs.logs import EpisodeLog
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.envs.vector import VectorEnvs
from trimtab.errors import TrimtabError
from trimtab.policies.policy import Policy
from trimtab.seeding import stream
from trimtab.spaces.layout import Arrays, Layout

STEP_CAP = 10_000
ATARI_STEP_CAP = 108_000
Player = Policy | Callable[[Any], Any]
Playing = Generator[None, None, list[dict[str, Any]]]


@dataclass(frozen=True)
class Plan:
    """Which episodes to play. With a split, an episode's number is its scenario's index."""

    numbers: Sequence[int]
    split: str | None
    seed: int
    num_envs: int
    deterministic: bool = True
    max_steps: int | None = None


@dataclass
class Episode:
    number: int
    rng: np.random.Generator
    state: Arrays
    fields: Arrays = field(default_factory=dict)
    log: EpisodeLog = field(default_factory=EpisodeLog)
    reward: float = 0.0
    total: float = 0.0
    length: int = 0

    def row(self, reader: Reader, capped: bool) -> dict[str, Any]:
        own = {"episode": self.number, "return": self.total, "length": self.length, "capped": capped}
        extra = {name: self.fields[name][0] for name in reader.objects} | self.log.take()
        return own | {f"env/{k}" if k in own or k == "scenario" else k: v for k, v in extra.items()}


def play(player: Player, task: Task, plan: Plan) -> list[dict[str, Any]]:
    """One row for each episode, in the plan's order. The environments are new, and closed afterwards."""
    steps = play_by_step(player, task, plan)
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value


def play_by_step(player: Player, task: Task, plan: Plan) -> Playing:
    """`play`, with a pause after each step."""
    if not plan.numbers:
        return []
    envs = [task.make()]
    try:
        game = _Game(player, task, plan, envs[0])
        if isinstance(envs[0], VectorEnv):
            yield from game.play_in_rounds(envs[0])
        else:
            # A plain function may keep a memory of its own, so it sees one episode at a time.
            count = min(plan.num_envs, len(plan.numbers)) if isinstance(player, Policy) else 1
            envs += (task.make() for _ in range(count - 1))
            yield from game.play(envs)
        return [game.rows[number] for number in plan.numbers]
    finally:
        for env in envs:
            task.release(env)


class _Game:
    def __init__(self, player: Player, task: Task, plan: Plan, env: Any) -> None:
        self.player, self.task, self.plan = player, task, plan
        self.scenarios = task.scenarios(plan.split)
        self.rows: dict[int, dict[str, Any]] = {}
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        spaces = getattr(env, prefix + "observation_space"), getattr(env, prefix + "action_space")
        if isinstance(player, Policy):
            _check_fit(player.observations, Layout(spaces[0]))
            _check_fit(player.actions, Layout(spaces[1], "action"))
            self.reader = Reader(Interface(*spaces, player.mask_source), player.distribution.choice_sizes())
        else:
            self.reader = Reader(Interface(*spaces, None), [])
        limit = getattr(env.spec, "max_episode_steps", None) or 0
        self.cap = plan.max_steps or max(limit, ATARI_STEP_CAP if task.atari else STEP_CAP)

    def _episode(self, number: int) -> Episode:
        state = self.player.initial_state(1) if isinstance(self.player, Policy) else {}
        return Episode(
            number, stream(self.plan.seed, "evaluation noise", number), state, self.reader.allocate(1)
        )

    def _seed(self, number: int) -> int:
        return episode_seed(self.plan.seed, "evaluation", number)

    def play(self, idle: list[Any]) -> Iterator[None]:
        idle, waiting = list(idle), list(reversed(self.plan.numbers))
        playing: list[tuple[Episode, Any]] = []
        try:
            while waiting or playing:
                while waiting and idle:
                    episode, env = self._episode(waiting.pop()), idle.pop()
                    options = None if self.scenarios is None else {"scenario": self.scenarios[episode.number]}
                    self._observe(episode, env, *reset(env, self._seed(episode.number), options), final=False)
                    playing.append((episode, env))
                for (episode, env), action in zip(playing, self._act([e for e, _ in playing]), strict=True):
                    episode.length += 1
                    observation, episode.reward, terminated, truncated, info = unpack_step(env.step(action))
                    episode.total += episode.reward
                    self._observe(episode, env, observation, info, final=terminated or truncated)
                    if terminated or truncated or episode.length >= self.cap:
                        self.rows[episode.number] = episode.row(self.reader, not (terminated or truncated))
                        idle.append(env)
                playing = [pair for pair in playing if pair[0].number not in self.rows]
                yield
        except TrimtabError as error:
            raise TrimtabError(
                f"Evaluation episode {episode.number}, step {episode.length}: {error}"
            ) from None

    def _observe(self, episode: Episode, env: Any, observation: Any, info: dict, final: bool) -> None:
        self.reader.write(episode.fields, 0, observation, self.reader.mask_of(env, info), final)
        if fault := self.reader.fault(episode.fields, 0):
            raise TrimtabError(f"{fault[1]}.")
        episode.log.add(info.get("log"))

    def play_in_rounds(self, env: VectorEnv) -> Iterator[None]:
        """Each round resets the whole VectorEnv and counts only the first episode in each of its slots."""
        size, reader = env.num_envs, self.reader
        envs = VectorEnvs(self.task, reader, self.plan.seed, range(size), env)
        flags = np.zeros((3, 1, size), np.bool_)
        flags[2] = True
        step = Rollout(
            *(reader.allocate(2, size), reader.allocate(1, size), reader.actions.allocate(1, size)),
            *(np.zeros(0), np.zeros(0), np.zeros((1, size)), *flags),
        )
        for first in sorted({number - number % size for number in self.plan.numbers}):
            episodes = [self._episode(first + i) for i in range(size)]
            envs.start([self._seed(episode.number) for episode in episodes])
            current = envs.current
            while any(episode.number not in self.rows for episode in episodes):
                for i, episode in enumerate(episodes):
                    episode.fields = {name: array[i : i + 1] for name, array in current.items()}
                for i, action in enumerate(self._act(episodes)):
                    for name, value in reader.actions.flatten(action).items():
                        step.actions[name][0, i] = value
                flags[:2] = False
                envs.step(step, 0)
                current = {name: array[1] for name, array in step.inputs.items()}
                logs = {log.pop("#env"): log for log in envs.finished_logs}
                envs.finished_logs.clear()
                for i, (episode, ended) in enumerate(zip(episodes, step.ended[0], strict=True)):
                    episode.reward = float(step.rewards[0, i])
                    episode.total += episode.reward
                    episode.length += 1
                    if episode.number not in self.rows and (ended or episode.length >= self.cap):
                        episode.log.add(logs.get(i) if ended else envs.logs[i].take())
                        self.rows[episode.number] = episode.row(reader, not ended)
                yield

    def _legal(self, action: Any) -> Any:
        """Many environments would score a function's impossible choice without a word."""
        space = self.reader.actions.space
        if isinstance(space, Discrete) and (
            np.ndim(action) or action not in range(space.start, space.start + space.n)
        ):
            raise TrimtabError(f"The policy chose {action!r}, which is not in {space}.")
        return action

    def _act(self, episodes: list[Episode]) -> list[Any]:
        policy = self.player
        if not isinstance(policy, Policy):
            return [self._legal(policy(self.reader.observations.item(e.fields, 0))) for e in episodes]
        # Sums depend on a batch's size and a row's place in it, so both are fixed for each episode.
        size = 4 if policy.convolutional else 16
        batches: list[dict[int, Episode]] = []
        for episode in episodes:
            place = episode.number % size
            if not (free := [batch for batch in batches if place not in batch]):
                batches.append({})
            (free[0] if free else batches[-1])[place] = episode
        actions = {}
        for batch in batches:
            rows = [batch.get(place) or next(iter(batch.values())) for place in range(size)]
            names = [name for name in rows[0].fields if name not in self.reader.objects]
            noise = None
            if not self.plan.deterministic:
                noise = np.zeros((size, policy.distribution.noise_size), np.float32)
                for place, episode in batch.items():
                    noise[place] = policy.distribution.draw_noise(episode.rng)
            chosen, state = policy.act_on_arrays(
                {name: np.concatenate([row.fields[name] for row in rows]) for name in names},
                {name: np.concatenate([row.state[name] for row in rows]) for name in rows[0].state},
                [row.reward for row in rows],
                noise,
            )
            for place, episode in batch.items():
                episode.state = {name: array[place : place + 1] for name, array in state.items()}
                actions[episode.number] = policy.actions.item(chosen, place)
        return [actions[episode.number] for episode in episodes]


def _check_fit(trained: Layout, given: Layout) -> None:
    for name in trained.leaves | given.leaves:
        a, b = (layout.leaves[name].space if name in layout.leaves else None for layout in (trained, given))
        # Observations may have other bounds, as nothing but image scaling reads them.
        alike = isinstance(a, Box) and isinstance(b, Box) and a.shape == b.shape
        if a != b and not (alike and trained.root == "observation"):
            raise TrimtabError(
                f"The policy was trained with {trained.describe(name)} {a}, but this environment has {b}."
            )
