"""RLtools: the networks and the training loop in one C++ program. The option is its back end."""

import os
import sys
import tempfile
from pathlib import Path

import gymnasium as gym

from timing import workloads as w

OWN_PENDULUM = """#include <rl_tools/rl/environments/pendulum/operations_cpu.h>
template <typename T, typename TI>
using ENVIRONMENT_FACTORY =
    rl_tools::rl::environments::Pendulum<rl_tools::rl::environments::pendulum::Specification<T, TI>>;
"""
MOST_STEPS = 1 << 40


class UnitTorque(gym.Wrapper):
    """RLtools needs actions in [-1, 1]. This is cheaper than Gymnasium's RescaleAction."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def step(self, action):
        return self.env.step([2 * action[0]])


def make(back_end, name):
    if back_end != "mkl":
        os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
    import rltools

    workload = w.WORKLOADS[name]
    folder = Path(tempfile.gettempdir(), "rltools", "pendulum")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "environment.h").write_text(OWN_PENDULUM)
    env = {"path": str(folder), "observation_dim": 3, "action_dim": 1}
    settings = {
        "interface_name": f"{name}_{back_end}".replace("-", "_"),
        "enable_evaluation": False,
        "enable_blas": back_end != "generic",
        "N_ENVIRONMENTS": workload.num_envs,
        "EPISODE_STEP_LIMIT": 200,
        "OPTIMIZER_ALPHA": w.LEARNING_RATE,
        "STEP_LIMIT": MOST_STEPS,
        **{f"{network}_HIDDEN_DIM": workload.hidden[0] for network in ("ACTOR", "CRITIC")},
    }
    if workload.algorithm == "ppo":
        settings |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": workload.rollout_steps, "N_EPOCHS": workload.epochs}
        settings |= {"BATCH_SIZE": workload.batch_size}
    else:
        settings |= {f"{network}_BATCH_SIZE": workload.batch_size for network in ("ACTOR", "CRITIC")}
        settings |= {"REPLAY_BUFFER_CAP": w.BUFFER_SIZE, "N_WARMUP_STEPS": w.LEARNING_STARTS}
    algorithm = getattr(rltools, workload.algorithm.upper())
    return algorithm(
        env if workload.own_env else lambda: UnitTorque(gym.make(workload.env)), **settings
    ).State(0)


def train(back_end, name):
    workload, state = w.WORKLOADS[name], make(back_end, name)
    # One of its steps is an iteration of PPO, or one step of SAC.
    calls = 1 if workload.algorithm == "ppo" else w.LEARNING_STARTS

    def job():
        for _ in range(calls):
            state.step()
        return workload.chunk if workload.algorithm == "ppo" else calls

    return job


if __name__ == "__main__":
    first = make("mkl", sys.argv[1])
    for _ in range(w.LEARNING_STARTS + 1):
        first.step()
    print(w.LEARNING_STARTS + 1)
