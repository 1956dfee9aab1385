"""What a checkpoint holds, when one is written, and how a run comes back from one."""

import math
import platform
import weakref
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

import gymnasium
import numba
import numpy as np
import torch

import trimtab
from trimtab.compute.step import Compute
from trimtab.errors import TrimtabError, notify
from trimtab.policies.policy import Policy, load_weights
from trimtab.spaces.batches import space_from_data
from trimtab.storage import DamagedFile, check_storable, load_tree, save_tree
from trimtab.training.callbacks import has_state
from trimtab.training.config import read_toml, refuse_changes, write_toml
from trimtab.training.offline import OfflineTraining
from trimtab.training.online import OnlineTraining
from trimtab.training.outputs import Outputs, by_name
from trimtab.training.run_folder import BEST, CONFIG, RunFolder, never_saved, stored_policy

if TYPE_CHECKING:
    from trimtab.training.trainer import Trainer


class Checkpoints:
    """Does nothing for a run without a folder."""

    def __init__(
        self,
        trainer: "Trainer",
        folder: RunFolder | None,
        training: OnlineTraining | OfflineTraining,
        outputs: Outputs,
        compute: Compute,
    ) -> None:
        # Weak, so that a trainer that is dropped unclosed frees its folder at once.
        self.trainer: Trainer = weakref.proxy(trainer)
        self.folder = folder
        self.training, self.outputs, self.compute = training, outputs, compute
        self.callbacks = by_name(filter(has_state, trainer.config.callbacks))
        self.best = -math.inf
        self.saved_at = monotonic()

    def write_config(self) -> None:
        if self.folder:
            write_toml(self.folder.path / CONFIG, self.trainer.config.to_dict())

    def after_iteration(self) -> None:
        config, iteration = self.trainer.config, self.trainer.iteration
        if (
            self.folder and iteration == 1
        ):  # Better to learn now than in an hour that a state cannot be stored.
            check_storable(self._surroundings(), "")
        by_count = config.checkpoint_every and iteration % config.checkpoint_every == 0
        by_time = config.checkpoint_seconds and monotonic() - self.saved_at >= config.checkpoint_seconds
        # A run that is stopping saves once its callbacks have ended.
        if (by_count or by_time) and not self.trainer.should_stop:
            self.save()

    def keep_if_best(self, score: float) -> None:
        if self.folder and score > self.best:
            self.best = score
            best = {
                "policy": self.trainer.policy.to_data(),
                "iteration": self.trainer.iteration,
                "score": score,
            }
            save_tree(self.folder.path / BEST, best)

    def _surroundings(self) -> dict[str, Any]:
        return {
            "training": self.training.state_dict(),
            "callbacks": {name: callback.state_dict() for name, callback in self.callbacks.items()},
            "writers": self.outputs.state_dict(),
        }

    def save(self) -> None:
        trainer = self.trainer
        if not self.folder:
            return
        for name, tensor in self.training.learner.state_dict().items():
            if isinstance(tensor, torch.Tensor) and tensor.isnan().any():
                raise TrimtabError(
                    f"'{name}' holds a NaN, so no checkpoint was written. The last one is intact."
                )
        if not trainer.config.validate_every:
            self.keep_if_best(trainer.metrics.peek("episode/return", -math.inf))
        state = self._surroundings() | {
            "config": trainer.config.to_dict(),
            "versions": _versions(),
            "paths": self.compute.paths,
            "iteration": trainer.iteration,
            "seconds": trainer.seconds,
            "best": self.best,
            "metrics": trainer.metrics.state_dict(),
            "policy": trainer.policy.to_data(),
            "learner": self.training.learner.save(self.folder.replay),
        }
        self.folder.save(trainer.iteration, state, trainer.config.keep_checkpoints)
        self.saved_at = monotonic()

    def restore(self) -> bool:
        """Bring back the folder's run. False if it has no checkpoint, and starts afresh."""
        if not self.folder:
            return False
        restored = self.folder.restore(self._load)
        if restored:  # It may be newer than the checkpoint.
            with suppress(DamagedFile):
                self.best = max(self.best, load_tree(self.folder.path / BEST)["score"])
        elif (self.folder.path / CONFIG).exists() and not never_saved(self.folder.path):
            refuse_changes(read_toml(self.folder.path / CONFIG), self.trainer.config.to_dict())
        self.write_config()
        return restored

    def _load(self, state: dict[str, Any]) -> None:
        trainer, config = self.trainer, self.trainer.config
        assert self.folder
        refuse_changes(state["config"], config.to_dict())
        _require_spaces(trainer.policy, state["policy"])
        load_weights(trainer.policy, state["policy"]["weights"])
        self.training.learner.load(state["learner"], self.folder.replay)  # Last of what can prove damaged.

        differences = [
            f"{name} was {old}" for name, old in state["versions"].items() if old != _versions()[name]
        ]
        same_device = state["config"]["device"] == config.device
        if not same_device:
            differences.append(f"the device was {state['config']['device']}")
        if config.compile == "off" and set(state["paths"].values()) - {"eager"}:
            differences.append("it was compiled")
        elif same_device:
            self.compute.paths.update(state["paths"])
        self.training.load_state_dict(state["training"])
        if differences:
            notify(f"The run resumes whole, but not bit for bit: {', '.join(differences)}.")

        trainer.iteration, trainer.seconds, self.best = state["iteration"], state["seconds"], state["best"]
        if config.steps is None and isinstance(budget := state["config"]["steps"], int):
            trainer.config = config.replace(steps=budget)
        trainer.policy.exploration = state["policy"]["exploration"]
        trainer.metrics.load_state_dict(state["metrics"])
        for name, callback in self.callbacks.items():
            callback.load_state_dict(state["callbacks"][name])
        self.outputs.load_state_dict(state["writers"])


def start_from(path: str, policy: Policy) -> None:
    """Give a new run another's weights and statistics."""
    stored, present = stored_policy(path), policy.to_data()
    _require_spaces(policy, stored)
    # The weights would fit, and mean something else.
    old, new = ({"transforms": data["transforms"]} | data["architecture"] for data in (stored, present))
    for name in ("hidden", "activation", "memory", "continuous", "transforms"):
        if old[name] != new[name]:
            shown = "distribution" if name == "continuous" else name
            raise TrimtabError(f"initial_weights has {shown} {old[name]}, but this run has {new[name]}.")
    # A critic that only one of them has is left out, or starts afresh.
    critic = ("network.critic.", "network.value.")
    weights = {
        k: v for k, v in stored["weights"].items() if k in present["weights"] or not k.startswith(critic)
    }
    load_weights(policy, {k: v for k, v in present["weights"].items() if k.startswith(critic)} | weights)


def _require_spaces(policy: Policy, data: dict[str, Any]) -> None:
    for name in ("observation_space", "action_space"):
        if (stored := space_from_data(data[name])) != (present := space_from_data(policy.to_data()[name])):
            raise TrimtabError(f"The stored run's {name} is {stored}, but this environment's is {present}.")


def _versions() -> dict[str, str]:
    versions = {module.__name__: str(module.__version__) for module in (trimtab, torch, np, numba, gymnasium)}
    return versions | {"processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}
