"""Every setting of a run, and its form as a TOML table."""

import copy
import enum
import functools
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)
from torch.nn import Module

from trimtab.algorithms.registry import SHORT, algorithm_class, algorithm_name
from trimtab.collect.team import Team
from trimtab.envs.digests import digest
from trimtab.envs.making import imported
from trimtab.envs.task import Task
from trimtab.envs.wrapping import maker_of, name_of
from trimtab.errors import TrimtabError, did_you_mean
from trimtab.kit.settings import Algorithm
from trimtab.policies.pipeline import transform_from_data, transform_to_data
from trimtab.policies.policy import Policy
from trimtab.settings import DEEPEST, Settings, require_shallow
from trimtab.training import env_args
from trimtab.training.callbacks import Callback, EarlyStopping, by_name, has_state
from trimtab.training.env_args import is_marker, marker
from trimtab.training.evaluation import MOST_EPISODES
from trimtab.training.identity import INDIRECT, STATE, describe
from trimtab.training.outputs import WRITERS
from trimtab.training.toml_files import read_toml, write_toml

__all__ = ["RunConfig", "override", "read_toml", "write_toml"]

# TOML has no null.
NONE = "none"
# The table of facts about the settings that are Python objects.
PYTHON = "python"
# The list of what a script or the command line changed in the course of a run.
CHANGED = "changed"


class RunConfig(Settings):
    """The arguments of `Trainer`, and the keys of config.toml."""

    model_config = ConfigDict(title="The trainer")
    synonyms: ClassVar[dict[str, str]] = {
        "n_envs": "num_envs",
        "total_timesteps": "steps",
        "algo": "algorithm",
    }
    # These change where and how long a run works, not what it computes.
    safe_to_change: ClassVar[tuple[str, ...]] = (
        "steps",
        "backend",
        "worker_timeout",
        "max_restarts",
        "ray_address",
        "worker_resources",
        "device",
        "writers",
        "progress",
        "log_level",
        "info_keys",
        "checks",
        "checkpoint_every",
        "checkpoint_seconds",
        "keep_checkpoints",
        "initial_weights",
        "ignore_changes",
        "dataset",  # It may move: its contents are checked.
    )

    env: Any = None
    """A Gymnasium id or "module:function"; in Python, the `task` argument."""
    dataset: Any = None
    """To learn from offline, or to replay beside what is collected: a Minari data set, id or folder, a dict
    of arrays, or an .npz file."""
    steps: PositiveInt | None = None
    """The budget in environment steps (offline, in updates); in Python, the argument of `fit`."""
    seed: NonNegativeInt = Field(default=0, lt=2**63)
    """Every random stream of the run derives from it."""
    num_envs: PositiveInt | None = Field(default=None, le=65_536)
    """Environments in all, divided evenly among the workers. The default is the algorithm's."""
    workers: PositiveInt = 1
    """How many collectors share the environments, for each learner."""
    learners: PositiveInt = Field(default=1, le=1024)
    """How many processes learn together, each from its share of the environments, batches and replay."""
    backend: Literal["auto", "inline", "process", "ray"] = "auto"
    """Where workers run, or with several learners, where those do. "auto" is inline for one worker and
    processes for more, or Ray given an address."""
    worker_timeout: float = Field(default=600.0, gt=0, le=1e6)
    """A worker that takes more seconds than this for one rollout counts as hung, and is restarted. A
    learner that keeps the others waiting so long stops the run."""
    max_restarts: NonNegativeInt = 3
    """How many times in a row a worker that died or hung is restarted before the run stops."""
    ray_address: str | None = None
    """The Ray cluster to join, as "host:port" or "auto". By default, a local Ray is started."""
    worker_resources: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    """What each Ray worker or learner reserves, such as {"CPU": 1, "GPU": 0.25}. By default, nothing."""
    device: str = "cpu"
    """The PyTorch device that learns, such as "cuda" or "mps"."""
    threads: PositiveInt = Field(default=1, le=1024)
    """PyTorch threads in each process. The last bits of a result depend on it."""
    compile: Literal["auto", "on", "off"] = "auto"
    """"auto" takes the fastest path that works, "on" insists on compiling, "off" runs eagerly."""
    checks: bool = True
    """Before the first update, check that every trainable parameter gets a gradient and moves."""
    checkpoint_every: PositiveInt | None = None
    """Also checkpoint after every so many iterations."""
    checkpoint_seconds: PositiveFloat | None = 60.0
    """Checkpoint when so many seconds have passed since the last."""
    keep_checkpoints: int = Field(default=3, ge=1)
    """How many of the latest checkpoints to keep."""
    validate_every: PositiveInt | None = None
    """Validate after every so many iterations, and log the result under val/."""
    validation_episodes: PositiveInt = Field(default=10, le=MOST_EPISODES)
    """Episodes in a validation, for a task without scenarios."""
    fast_dev_run: PositiveInt | None = Field(default=None, le=MOST_EPISODES)
    """Try every stage on so many scenarios (or episodes), then stop."""
    initial_weights: str | Policy | None = None
    """A run folder, a checkpoint, a policy file or a `Policy` to fine-tune."""
    critic_warm_up: NonNegativeInt | None = None
    """With `initial_weights`, the steps for which only the critic learns; 0 frees the actor at once. By
    default, for a new critic, 20,000, or off-policy as many as make 3,000 updates."""
    ignore_changes: tuple[str, ...] = ()
    """Parts of `env_args` or of Python objects that may differ between runs, such as "env.log_folder"."""
    progress: bool = True
    """Show progress on standard error."""
    log_level: Literal["info", "debug"] = "info"
    """"debug" also keeps the values that are logged at that level."""
    writers: tuple[Any, ...] = ()
    """Where metrics go besides metrics.jsonl: "csv", "tensorboard", "wandb", "mlflow" or a `Writer`."""
    transforms: tuple[Any, ...] = ()
    """Transforms that come before the default ones."""
    callbacks: tuple[Any, ...] = ()
    """Callbacks, called in this order."""
    env_args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for making the environment."""
    wrappers: tuple[Any, ...] = ()
    """Gymnasium wrappers, innermost first: callables, "module:name", or tables with `name` and arguments."""
    info_keys: tuple[str, ...] = ()
    """Entries of `info` whose last value in each episode is logged under env/, and reported."""
    groups: dict[str, tuple[str, ...]] | None = None
    """With several agents: each policy's name, with the agents that share it. By default those share whose
    names differ only in a trailing number, and whose spaces are equal."""
    opponents: dict[str, Any] | None = None
    """Agents that do not learn, each with its player: a `Policy`, a function, "random", "module:function", or
    the path of a run."""
    self_play: bool = False
    """In half of the games, one side meets past policies from a pool."""
    self_play_pool: int = Field(default=8, ge=2, le=256)
    """How many past policies the pool holds."""
    self_play_every: PositiveInt = 10
    """Iterations between two additions to the pool, and by default between two validations."""
    validation_opponent: Any = None
    """In self-play, the player whom each side meets in validation and evaluation. By default, "random"."""
    algorithm: Algorithm
    """The algorithm and its settings."""

    @field_validator("groups", "opponents", mode="before")
    @classmethod
    def _agents_by_name(cls, given: Any, info: Any) -> Any:
        """An agent may be any object, such as a number."""
        if not isinstance(given, Mapping):
            return given
        lists = list | tuple | range if info.field_name == "groups" else ()
        return {str(k): tuple(map(str, v)) if isinstance(v, lists) else v for k, v in given.items()}

    @field_validator("initial_weights", mode="before")
    @classmethod
    def _one_policy(cls, given: Any) -> Any:
        if isinstance(given, Team):
            raise TrimtabError(
                "initial_weights takes one policy, such as policy[agent]. To give each group its own, name "
                "the run's folder."
            )
        return given

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "RunConfig":
        """From a TOML table. A part that exists only in Python is refused by name."""
        require_shallow(data, "A setting", tagged=True)
        data = {key: value for key, value in data.items() if key not in (PYTHON, CHANGED)}
        _refuse_markers(data)
        values: dict[str, Any] = with_nones(data) | {"env_args": env_arguments(data)}
        values["wrappers"] = env_wrappers(data)
        for key, kind in (("env", str), ("transforms", list), ("callbacks", list), ("writers", list)):
            if not isinstance(values.get(key) or kind(), kind):
                raise TrimtabError(f"The setting '{key}' must be {'text' if kind is str else 'a [list]'}.")
        algorithm = with_nones(_spelt_out(_named(values.get("algorithm", {}), "algorithm")))
        kind_of_algorithm = algorithm_class(str(algorithm.pop("name", "ppo")))
        for key in values.keys() & kind_of_algorithm.model_fields.keys() - cls.model_fields.keys():
            raise TrimtabError(f"'{key}' is a setting of the algorithm: put it under [algorithm].")
        for key in algorithm.keys() & cls.model_fields.keys() - kind_of_algorithm.model_fields.keys():
            raise TrimtabError(f"'{key}' is a setting of the trainer: put it above [algorithm].")
        values["algorithm"] = kind_of_algorithm(**algorithm)
        values["transforms"] = [
            transform_from_data(_named(t, "transforms")) for t in values.get("transforms") or ()
        ]
        values["callbacks"] = [_callback(_named(c, "callbacks")) for c in values.get("callbacks") or ()]
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Every setting as TOML values, with a marker and facts for each part that exists only in Python."""
        kind = type(self.algorithm)
        name = algorithm_name(kind)
        settings = self.algorithm.model_dump()
        env, arguments = self.env, self.env_args
        wrappers = [*(env.wrappers if isinstance(env, Task) else ()), *self.wrappers]
        if isinstance(env, Task) and env.name and env.replayable and not env.splits:
            arguments, env = env.env_args, env.name
        values = {key: getattr(self, key) for key in type(self).model_fields} | {
            "env": f"<python: Task {env.label}>" if isinstance(env, Task) else env,
            "algorithm": {"name": name} | settings,
            "dataset": marker(self.dataset) if isinstance(self.dataset, Mapping) else self.dataset,
            "env_args": env_args.encode(arguments),
            "initial_weights": _origin_entry(self.initial_weights),
            "opponents": self.opponents and {k: _origin_entry(v) for k, v in self.opponents.items()},
            "validation_opponent": _origin_entry(self.validation_opponent),
            "wrappers": [_wrapper_entry(wrapper) for wrapper in wrappers],
            "transforms": [_marked(transform_to_data(transform)) for transform in self.transforms],
            "writers": [_writer_name(writer) for writer in self.writers],
            # Those without state are only among the facts, as a resume may add or drop one.
            "callbacks": [
                {"name": "EarlyStopping"} | callback.arguments()
                if type(callback) is EarlyStopping
                else callback
                for callback in self.callbacks
                if has_state(callback)
            ],
        }
        table = plain(values)
        objects = {"env": _registered(env) if isinstance(env, str) else env}
        objects |= {
            f"env_args.{k}": v for k, v in arguments.items() if _has_marker(table["env_args"][str(k)])
        }
        objects |= {"algorithm.name": kind if ":" in name else None}
        for key, value in self.algorithm:
            if key not in table["algorithm"] or _has_marker(table["algorithm"][key]):
                objects[f"algorithm.{key}"] = value
        for place, (wrapper, entry) in enumerate(zip(wrappers, table["wrappers"], strict=True)):
            objects[f"wrappers.{place}"] = _wrapper_object(wrapper, entry)
        for place, transform in enumerate(self.transforms):
            objects[f"transforms.{place}"] = transform if _has_marker(table["transforms"][place]) else None
        players = {f"opponents.{agent}": player for agent, player in (self.opponents or {}).items()}
        for path, player in (players | {"validation_opponent": self.validation_opponent}).items():
            objects[path] = None if isinstance(player, str | PurePath | Module) else player
        facts: dict[str, str] = {}
        for path, value in objects.items():
            facts |= {} if value is None else describe(value, path)
        for key, callback in by_name(c for c in self.callbacks if type(c) is not EarlyStopping).items():
            facts |= _callback_facts(callback, f"callbacks.{key.removesuffix(' 1')}")
        return table | ({PYTHON: facts} if facts else {})


def _registered(name: str) -> Any:
    """What the name of one of the user's own environments stands for."""
    module, _, attribute = name.rpartition(":")
    if module and (found := imported(name)) is not None:
        return found
    spec = gym.registry.get(attribute)
    maker: Any = spec and spec.entry_point
    if isinstance(maker, str):
        module, _, attribute = maker.partition(":")
        if module.partition(".")[0] in ("gymnasium", "trimtab", "ale_py"):
            return None
        maker = gym.envs.registration.load_env_creator(maker)
    return spec and {"entry_point": maker, "kwargs": spec.kwargs, "max_episode_steps": spec.max_episode_steps}


def _callback_facts(callback: Callback, path: str) -> dict[str, str]:
    """Where a callback writes is no setting, and one without state may only be watching."""
    prefix = "" if has_state(callback) else INDIRECT
    return {
        key: fact if fact.startswith((INDIRECT, STATE)) else prefix + fact
        for key, fact in describe(callback, path).items()
        if not re.match(rf"{INDIRECT}?['\"].*{re.escape(os.sep)}", fact)
    }


def _origin_entry(source: Any) -> Any:
    if not isinstance(source, Policy):
        return source
    return f"<python: Policy {digest(source.snapshot(witnessed=False)['weights'])[:8]}>"


def _writer_name(writer: Any) -> Any:
    names = {kind: name for name, kind in WRITERS.items()}
    return names[type(writer)] if type(writer) in names and writer.own_path is None else writer


def _has_marker(value: Any) -> bool:
    return any(is_marker(item) for _, item in _flat(value))


def env_arguments(data: Mapping[str, Any]) -> dict[str, Any]:
    table = data.get("env_args", {})
    if not isinstance(table, Mapping):
        raise TrimtabError("The setting 'env_args' must be a table: [env_args], then name = value.")
    _refuse_markers({"env_args": table})
    return {key: env_args.decode(value) for key, value in table.items()}


def env_wrappers(data: Mapping[str, Any]) -> list[Any]:
    wrappers = data.get("wrappers", [])
    if not isinstance(wrappers, list):
        raise TrimtabError("The setting 'wrappers' must be a [list].")
    _refuse_markers({"wrappers": wrappers})
    return env_args.decode(wrappers)


def _wrapper_object(wrapper: Any, entry: Any) -> Any:
    """What the entry does not say of a wrapper."""
    if _has_marker(entry):
        return wrapper
    return None if name_of(entry).startswith("gymnasium.") else maker_of(wrapper)


def _wrapper_entry(wrapper: Any) -> Any:
    """One of Gymnasium's goes by its name, so that the command line can use the run."""
    if isinstance(wrapper, Mapping):
        return env_args.encode({**wrapper, "name": _wrapper_entry(wrapper.get("name"))})
    if isinstance(wrapper, functools.partial) and not wrapper.args:
        return _wrapper_entry({"name": wrapper.func} | wrapper.keywords)
    if isinstance(wrapper, type) and getattr(gym.wrappers, name := wrapper.__name__, None) is wrapper:
        return f"gymnasium.wrappers:{name}"
    return wrapper if isinstance(wrapper, str) else marker(wrapper)


def _refuse_markers(data: Mapping[str, Any]) -> None:
    for key, value in _flat(data):
        if is_marker(value):
            raise TrimtabError(
                f"The setting '{key}' is {value}, which exists only in Python. Use the script that made "
                "this run, with resume=True to continue it or load_policy to use it."
            )


def _marked(transform: dict[str, Any]) -> dict[str, Any]:
    name = transform.pop("python", None)
    return transform if name is None else {"name": f"<python: {name}>"} | transform


def plain(value: Any) -> Any:
    if isinstance(value, enum.Enum) and isinstance(value, int | float | str):
        value = value.value
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, PurePath):
        return NONE if value is None else str(value)
    return value if isinstance(value, bool | int | float | str) else marker(value)


def with_nones(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: None if isinstance(v, str) and v.lower() == NONE else v for key, v in table.items()}


def _named(entry: Any, setting: str) -> dict[str, Any]:
    if not isinstance(entry, str | Mapping):
        raise TrimtabError(f"The setting '{setting}' takes a name or a table with a name, not {entry!r}.")
    return {"name": entry} if isinstance(entry, str) else dict(entry)


def _spelt_out(algorithm: dict[str, Any]) -> dict[str, Any]:
    short = SHORT.get(str(algorithm.get("name")).lower())
    return short | algorithm | {"name": short["name"]} if short else algorithm


def _callback(entry: dict[str, Any]) -> Callback:
    if (name := entry.pop("name", None)) != "EarlyStopping":
        raise TrimtabError(f"The only callback that a settings file can name is EarlyStopping, not {name!r}.")
    try:
        return EarlyStopping(**with_nones(entry))
    except TypeError as error:
        raise TrimtabError(f"{error}.") from None


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _flat(item, key)
    else:
        yield key, value


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML, JSON, or else plain text."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(\.\d+|\d+\.)(e[-+]?\d+)?", text, re.IGNORECASE):  # TOML wants 0.5 and 5.0.
        return float(text)
    if re.fullmatch(r"\(.*\)", text):
        text = f"[{text[1:-1]}]"
    try:
        with suppress(ValueError):
            return tomllib.loads(f"value = {text}")["value"]
        return json.loads(text) if text.startswith(("{", "[")) or text == "null" else text
    except RecursionError:
        raise TrimtabError(f"{text:.20}... is nested too deeply. The limit is {DEEPEST} levels.") from None
    except ValueError:
        return text


def override(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a TOML table with changes, each keyed by a setting's name or by "table.name"."""
    require_shallow([dict(config), dict(changes)], "A setting", tagged=True)
    result = copy.deepcopy(dict(config))
    algorithm = result["algorithm"] = _named(result.get("algorithm", {}), "algorithm")
    for key, value in changes.items():
        if key in ("algorithm", "algorithm.name"):
            algorithm.update(_named(value, "algorithm"))
    kind = algorithm_class(str(algorithm.get("name", "ppo")))
    for key, value in changes.items():
        table, _, name = key.partition(".")
        if table == "algorithm":
            algorithm.update({name: value} if name else {})
        elif table in ("env_args", "opponents", "groups") and name:
            result[table] = (result[table] if isinstance(result.get(table), dict) else {}) | {name: value}
        elif key in kind.model_fields:
            algorithm[key] = value
        elif key in RunConfig.model_fields:
            result[key] = value
        else:
            raise unknown_setting(key, kind)
    return result


def unknown_setting(key: str, kind: type[Algorithm]) -> TrimtabError:
    known = [*kind.model_fields, *RunConfig.model_fields]
    synonym = (kind.synonyms | RunConfig.synonyms).get(key)
    hint = did_you_mean(synonym or key, known) or f" {kind.__name__} has: {', '.join(kind.model_fields)}."
    return TrimtabError(f"Neither {kind.__name__} nor the trainer has a setting '{key}'.{hint}")
