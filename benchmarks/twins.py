"""Time TQC, CrossQ and SAC with hindsight against their twins in Stable-Baselines3 and sb3-contrib.

    taskset -c 0 python benchmarks/twins.py

Both sides get the same environment, networks, batch size and updates. They take turns on one thread, and
the figures are medians of CPU time, after a first turn that compiles.
"""

import argparse
import statistics
import time

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from tasks import BitFlipping

import trimtab as tt

START = 200


def reaching() -> gym.Env:
    """Bit flipping with a Box action, whose largest element is the bit to flip."""
    return gym.wrappers.TransformAction(BitFlipping(10), np.argmax, gym.spaces.Box(-1, 1, (10,)))


def cheetah() -> gym.Env:
    return gym.make("HalfCheetah-v5")


SHARED = {"learning_starts": START, "buffer_size": 100_000}
WIDTHS = {"net_arch": {"pi": [256, 256], "qf": [512, 512]}}
TWINS = {
    "TQC": (cheetah, tt.TQC, {}, lambda env: sb3_contrib.TQC("MlpPolicy", env, **SHARED)),
    "CrossQ": (
        cheetah,
        tt.CrossQ,
        {},
        lambda env: sb3_contrib.CrossQ("MlpPolicy", env, policy_kwargs=WIDTHS, **SHARED),
    ),
    "hindsight": (
        reaching,
        tt.SAC,
        {"hindsight": "future"},
        lambda env: sb3.SAC("MultiInputPolicy", env, replay_buffer_class=sb3.HerReplayBuffer, **SHARED),
    ),
}


def compare(name: str, steps: int, repeats: int) -> str:
    env, kind, settings, twin = TWINS[name]
    theirs, seconds = twin(env()), []
    with tt.Trainer(env, kind(rollout_steps=steps, **SHARED, **settings), progress=False) as ours:
        ours.fit(START + steps)
        theirs.learn(START + 3)
        for _ in range(repeats):
            began = time.process_time()
            ours.fit(ours.steps + steps)
            between = time.process_time()
            theirs.learn(steps, reset_num_timesteps=False)
            seconds.append((between - began, time.process_time() - between))
    own, other = (statistics.median(each) for each in zip(*seconds, strict=True))
    return f"| {name} | {steps / own:.0f} | {steps / other:.0f} | {other / own:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(TWINS), default=list(TWINS))
    parser.add_argument("--steps", type=int, default=60, help="in each turn")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| | trimtab, steps/s | Twin, steps/s | Ratio |\n|---|--:|--:|--:|")
    for name in options.only:
        print(compare(name, options.steps, options.repeats), flush=True)
