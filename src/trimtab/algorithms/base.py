"""What an algorithm is: frozen settings, and a learner built from them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt
from torch import nn

from trimtab.algorithms import registry
from trimtab.collect.actor import ActorFactory, Exploration, TorchActor, eager_reason
from trimtab.compute.attributes import attributes_of, load_attributes
from trimtab.compute.optimizer import Adam
from trimtab.compute.schedules import Scheduled, value_at
from trimtab.compute.step import Compute, Function, Step, Tensors
from trimtab.envs.interface import Interface
from trimtab.envs.rollout import Rollout
from trimtab.errors import TrimtabError, notify
from trimtab.metrics.metrics import Metrics
from trimtab.policies.networks import Activation, Architecture
from trimtab.policies.pipeline import with_defaults
from trimtab.policies.policy import Policy, load_weights
from trimtab.policies.transforms import Transform
from trimtab.seeding import stream
from trimtab.settings import Settings

EXPLODING_NORM = 1e6


@dataclass(frozen=True)
class Context:
    """What the trainer gives an algorithm to build its learner with."""

    interface: Interface
    transforms: Sequence[Transform]
    compute: Compute
    metrics: Metrics
    seed: int
    num_envs: int
    run_dir: Path | None


class Algorithm(Settings):
    """The settings that every algorithm has. A subclass adds its own, and `build`."""

    default_num_envs: ClassVar[int] = 1
    synonyms: ClassVar[dict[str, str]] = {
        "lr": "learning_rate",
        "n_steps": "rollout_steps",
        "n_epochs": "epochs",
        "batch_size": "minibatch_size",
        "minibatch_size": "batch_size",
        "ent_coef": "entropy_coef",
        "vf_coef": "value_coef",
        "net_arch": "hidden",
        "discount": "gamma",
    }

    learning_rate: Scheduled = 3e-4
    """Adam's step size: a number or a schedule."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay, as in AdamW."""
    max_grad_norm: float | None = Field(default=None, gt=0)
    """Gradients with a larger norm are scaled down to this one."""
    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount for each step."""
    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the default network's layers."""
    activation: Activation = "tanh"
    """The default network's non-linearity."""
    network: Callable[[Any], nn.Module] | None = None
    """Given the encoded observation space, returns your own module from observation to features."""
    normalize_observations: bool = False
    """Standardise Box observations by their running mean and standard deviation."""

    def build(self, context: Context) -> "Learner":
        raise NotImplementedError

    def make_policy(self, context: Context, **architecture: Any) -> Policy:
        """A policy from these settings, and further fields of `Architecture`."""
        own: dict[str, Any] = {"hidden": self.hidden, "activation": self.activation, "network": self.network}
        interface = context.interface
        return Policy(
            interface.observation_space,
            interface.action_space,
            Architecture(**own | architecture),
            with_defaults(context.transforms, self.normalize_observations),
            interface.mask_source,
        ).to(context.compute.device)

    @classmethod
    def preset(cls, env_id: str, **changes: Any) -> Self:
        """The tuned settings for an environment, with any changes."""
        settings = registry.preset(cls.__name__, env_id)["algorithm"]
        del settings["name"]
        return cls(**settings | changes)


class Learner(nn.Module):
    """A policy with what trains it. Its parameters and buffers are checkpointed; the rest is in `save`.

    In each iteration the trainer calls `begin`, then `learn` once or more, then `end`.
    """

    stride: int | None = None
    """With one worker, `learn` is called after every so many rows; None: once for the whole rollout."""
    max_lag: int = 0
    """Workers collect so many rollouts ahead, and so act with a policy that is as many iterations old."""

    def __init__(self, settings: Algorithm, context: Context, policy: Policy) -> None:
        super().__init__()
        self.settings, self.context, self.policy = settings, context, policy
        self.metrics, self.device = context.metrics, context.compute.device
        self.make_actor: ActorFactory = TorchActor
        self._results: list[Tensors] = []
        self._warned = False
        self._steps: list[Step] = []
        self.steps, self.rng = 0, stream(context.seed, "learn", 0)
        self._transient = set(vars(self))

    def begin(self, steps: int, iteration: int) -> None:
        self.steps = steps
        self.rng = stream(self.context.seed, "learn", iteration)
        for adam in self._optimizers:
            adam.require_attached()
            adam.refresh()
        if [step for step in self._steps if step.refresh()]:
            self.choose_again()

    def choose_again(self) -> None:
        """The network has been touched."""

    def exploration(self, steps: int) -> Exploration:
        """How to explore at this many steps. The keys must never change."""
        return {}

    def learn(self, rollout: Rollout, start: int, stop: int) -> None:
        """Learn from these rows of a rollout."""
        raise NotImplementedError

    def episodes_cut(self, envs: Sequence[int]) -> None:
        """In these environments the next rollout does not continue the last: they start fresh episodes."""

    def optimizer(self, module: nn.Module, prefix: str, eps: float = 1e-8) -> Adam:
        return Adam(
            functools.partial(module.named_parameters, prefix),
            max_grad_norm=self.settings.max_grad_norm,
            weight_decay=self.settings.weight_decay,
            eps=eps,
        )

    def compiled(self, name: str, update: Function) -> Step:
        """An update, run the fastest way that the run allows."""
        reason = eager_reason(self.policy)
        self._steps.append(self.context.compute.step(name, update, self, training=True, eager_reason=reason))
        return self._steps[-1]

    def scheduled(self, *names: str) -> Tensors:
        """Settings' present values as tensors named "#...": a compiled step would freeze Python numbers."""
        values = {name: value_at(getattr(self.settings, name), self.steps) for name in names}
        return {f"#{name}": torch.tensor(value, device=self.device) for name, value in values.items()}

    def record(self, results: Tensors) -> None:
        """Keep an update's scalars, keyed by metric name, to be logged at the iteration's end."""
        self._results.append(results)

    @functools.cached_property
    def _optimizers(self) -> list[Adam]:
        return [part for part in self.modules() if isinstance(part, Adam)]

    @property
    def has_updated(self) -> bool:
        return not self._optimizers or any(adam.count.item() for adam in self._optimizers)

    def end(self) -> None:
        results, self._results = self._results, []
        for key in dict.fromkeys(key for result in results for key in result):
            values = torch.stack([result[key] for result in results if key in result])
            self.metrics.log_many(key, values)
            if (
                key.endswith("gradient_norm")
                and not self._warned
                and EXPLODING_NORM < values.max().item() < torch.inf
            ):
                self._warned = True
                notify(
                    f"The gradient norm has exploded to {values.max():.1e}. Check the scale of observations "
                    "and rewards (`trimtab check`), or lower learning_rate."
                )
        self.metrics.log("train/learning_rate", value_at(self.settings.learning_rate, self.steps), "last")
        for adam in self._optimizers:
            adam.require_attached()
        if any(adam.faults.item() for adam in self._optimizers):
            raise TrimtabError(
                f"A loss or its gradient was NaN or infinite after step {self.steps}. It never reached the "
                "weights or a checkpoint. Check your network and the rewards' scale, or lower learning_rate."
            )

    def save(self, folder: Path) -> dict[str, Any]:
        """The state, as arrays and JSON values. What is large may go into new files in `folder`, if
        their names are listed under "files"."""
        membership = {
            name: part.membership() for name, part in self.named_modules() if isinstance(part, Adam)
        }
        tensors = {name: value for name, value in self.state_dict().items() if not name.startswith("policy.")}
        return {"tensors": tensors, "files": [], "membership": membership, "attributes": attributes_of(self)}

    def load(self, state: dict[str, Any], folder: Path) -> None:
        """The policy has been loaded already."""
        for name, part in self.named_modules():
            if isinstance(part, Adam) and name in state["membership"]:
                part.load_membership(state["membership"][name])
        load_weights(self, self.policy.state_dict(prefix="policy.") | state["tensors"])
        load_attributes(self, state["attributes"])
