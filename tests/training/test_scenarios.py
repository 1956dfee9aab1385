"""Training and evaluation over finite lists of scenarios."""

import json
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch

import trimtab as tt

PLAYED = []


class Errand:
    """Scenario n takes 2 to 6 noisy steps, and pays for guessing whether n is odd."""

    def __init__(self, number, rng, log):
        PLAYED.append(number)
        log("number", number, "last")
        self.number, self.rng, self.left = number, rng, 2 + number % 5
        self.state = {"odd": number % 2, "noise": 0.0, "right": False}

    @property
    def done(self):
        return self.left == 0

    def step(self, guess):
        self.left -= 1
        self.state = self.state | {"noise": self.rng.normal(), "right": guess == self.number % 2}


class Look:
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __call__(self, state):
        return [state["odd"], state["noise"]]


class Guess:
    action_space = gym.spaces.Discrete(2)

    def __call__(self, state, action):
        return int(action)


REWARD = {"right": lambda state: float(state["right"]), "luck": (0.01, lambda state: state["noise"])}


def task(reward=REWARD, **splits):
    PLAYED.clear()
    usual = {"train": range(23), "val": range(100, 111), "test": range(200, 237)}
    return tt.Task.from_simulator(Errand, Look(), Guess(), reward, **usual | splits)


def trainer(task, **settings):
    algorithm = tt.PPO(rollout_steps=16, minibatch_size=32, epochs=2, hidden=(16,), learning_rate=0.01)
    return tt.Trainer(task, algorithm, **{"num_envs": 4, "compile": "off", "progress": False} | settings)


def rows(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in row.items() if k != "seconds" and not k.startswith("time/")} for row in lines]


def test_37_scenarios_give_the_same_37_rows_with_any_number_of_environments():
    with trainer(task()) as trained:
        trained.fit(iterations=1)
    reports = []
    for num_envs in (1, 4, 64, 1, 4, 64):
        reports.append(tt.evaluate(trained.policy, task(), split="test", num_envs=num_envs).episodes)
        assert sorted(PLAYED) == list(range(200, 237))
    assert all(report == reports[0] for report in reports)
    expected = [(n, n, 2 + n % 5) for n in range(200, 237)]
    assert [(row["scenario"], row["number"], row["length"]) for row in reports[0]] == expected
    for row in reports[0]:
        assert row["return"] == pytest.approx(row["reward/right"] + 0.01 * row["reward/luck"])


@pytest.mark.parametrize("num_envs", [1, 4, 64])
def test_the_trainer_plays_each_test_scenario_once(num_envs):
    with trainer(task(), num_envs=num_envs) as trained:
        trained.fit(iterations=1)
        PLAYED.clear()
        first = trained.evaluate("test").episodes
        assert sorted(PLAYED) == [row["number"] for row in first] == list(range(200, 237))
        assert trained.evaluate("test").episodes == first


def test_training_reshuffles_each_pass_by_its_seed():
    def order(seed):
        with trainer(task(), num_envs=1, seed=seed) as trained:
            trained.fit(steps=400)
        return list(PLAYED)

    played = order(3)
    passes = [played[start : start + 23] for start in (0, 23, 46)]
    assert all(sorted(one) == list(range(23)) for one in passes)
    assert len({tuple(one) for one in passes}) == 3
    assert played == order(3) != order(4)


def test_many_environments_cover_the_training_split_evenly():
    with trainer(task(train=range(0, 115, 5))) as trained:
        trained.fit(steps=600)
    counts = Counter(PLAYED)
    assert len(counts) == 23 and max(counts.values()) - min(counts.values()) <= 1


def test_training_on_scenarios_resumes_bit_for_bit(tmp_path):
    with trainer(task(), run_dir=tmp_path / "whole", validate_every=2) as whole:
        whole.fit(iterations=7)
    for iterations in (3, 4, 7):
        with trainer(task(), run_dir=tmp_path / "parts", validate_every=2, resume=True) as parts:
            parts.fit(iterations=iterations)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert {"val/return", "val/reward/right", "env/number"} <= rows(tmp_path / "whole")[1].keys()
    torch.testing.assert_close(parts.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)


def test_a_resume_with_other_scenarios_is_refused(tmp_path):
    with trainer(task(), run_dir=tmp_path) as trained:
        trained.fit(iterations=1)
    with pytest.raises(tt.TrimtabError, match="scenarios"):
        trainer(task(train=range(1, 24)), run_dir=tmp_path, resume=True)


def test_early_stopping_watches_validation(tmp_path):
    class Contrary(Errand):
        """On validation the other answer is right, so training makes it worse."""

        def step(self, guess):
            super().step(1 - guess if self.number >= 100 else guess)

    contrary = tt.Task.from_simulator(Contrary, Look(), Guess(), REWARD, train=range(23), val=range(100, 111))
    stopping = tt.EarlyStopping(patience=3, restore_best=True)
    with trainer(contrary, run_dir=tmp_path, validate_every=2, callbacks=[stopping]) as trained:
        trained.fit(iterations=100)
        restored = trained.evaluate("val").means()["reward/right"]
    validations = [row for row in rows(tmp_path) if "val/return" in row]
    best = max(validations, key=lambda row: row["val/return"])
    assert trained.iteration == best["iteration"] + 6 < 100
    assert rows(tmp_path)[-1]["episode/return"] > rows(tmp_path)[0]["episode/return"]
    assert restored == best["val/reward/right"]


class Lazy:
    def __init__(self, length):
        self.length, self.read = length, set()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        assert type(index) is int and 0 <= index < self.length
        self.read.add(index)
        return index


def test_lazy_scenarios_are_read_only_as_needed(tmp_path):
    train, test = Lazy(1_000_000), Lazy(5)
    with trainer(task(train=train, test=test), run_dir=tmp_path) as trained:
        trained.fit(iterations=2)
        assert 0 < len(train.read) < 500
        assert [row["number"] for row in trained.evaluate("test").episodes] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_an_empty_split_is_an_error(split):
    with pytest.raises(tt.TrimtabError, match=f"'{split}' split is empty"):
        task(**{split: []})


def test_fast_dev_run_tries_every_stage_on_a_few_scenarios():
    with trainer(task(), fast_dev_run=2) as trained:
        trained.fit(steps=1_000_000)
        assert len(trained.evaluate("test").episodes) == 2
    assert trained.iteration == 1
    assert set(PLAYED) == {0, 1, 100, 101, 200, 201}
