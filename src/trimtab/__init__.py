"""Reinforcement learning in PyTorch: fast, checked, and exactly resumable."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "TrimtabError": "errors",
    "NonTensor": "spaces.layout",
    "Constant": "compute.schedules",
    "Geometric": "compute.schedules",
    "Linear": "compute.schedules",
    "Metrics": "metrics.metrics",
    "Writer": "metrics.writers",
    "Task": "envs.task",
    "make_env": "envs.making",
    "Policy": "policies.policy",
    "Transform": "policies.transforms",
    "Clip": "policies.transforms",
    "Flatten": "policies.transforms",
    "Normalize": "policies.transforms",
    "RescaleActions": "policies.transforms",
    "ScaleImages": "policies.transforms",
    "FrameStack": "policies.history",
    "PreviousAction": "policies.history",
    "PreviousReward": "policies.history",
    "Algorithm": "algorithms.base",
    "Learner": "algorithms.base",
    "PPO": "algorithms.ppo",
    "IMPALA": "algorithms.impala",
    "A2C": "algorithms.a2c",
    "Reinforce": "algorithms.reinforce",
    "SARSA": "algorithms.sarsa",
    "DQN": "algorithms.dqn",
    "DDPG": "algorithms.ddpg",
    "TD3": "algorithms.td3",
    "SAC": "algorithms.sac",
    "REDQ": "algorithms.redq",
    "BC": "algorithms.bc",
    "CQL": "algorithms.cql",
    "IQL": "algorithms.iql",
    "Callback": "training.callbacks",
    "EarlyStopping": "training.callbacks",
    "Report": "training.evaluation",
    "evaluate": "training.evaluation",
    "record_dataset": "training.recording",
    "load_policy": "training.run_folder",
    "Trainer": "training.trainer",
}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    pass


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trimtab' has no attribute '{name}'")
    # Importing PyTorch makes many objects and little garbage, and the search for it slows start-up.
    collecting = gc.isenabled()
    gc.disable()
    try:
        globals()[name] = getattr(importlib.import_module(f"trimtab.{_HOMES[name]}"), name)
    finally:
        if collecting:
            gc.enable()
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
