"""TorchRL. The option "compiled" puts the policy and the whole update under `torch.compile`."""

import itertools

import gymnasium as gym
import torch
from tensordict import TensorDict
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from tensordict.nn import TensorDictSequential as Sequential
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import DoubleToFloat, EnvBase, GymWrapper, TransformedEnv
from torchrl.objectives.value import GAE, functional

from timing import workloads as w

torch.distributions.Distribution.set_default_validate_args(False)


class Pendulum(EnvBase):
    def __init__(self, count):
        super().__init__(device=w.DEVICE, batch_size=[count])
        self.observation_spec = Composite(observation=Unbounded((count, 3)), shape=[count])
        self.action_spec, self.reward_spec = Bounded(-2, 2, (count, 1)), Unbounded((count, 1))

    def _reset(self, data):
        """All copies end together."""
        self.state, self.time = w.swing_start(torch.rand(*self.batch_size, 2, device=self.device)), 0
        return TensorDict({"observation": w.swing_seen(self.state)}, self.batch_size)

    def _step(self, data):
        (self.state, reward), self.time = w.swing(self.state, data["action"]), self.time + 1
        done = torch.full_like(reward[:, None], self.time == w.PENDULUM_STEPS, dtype=torch.bool)
        results = {"observation": w.swing_seen(self.state), "reward": reward[:, None], "done": done}
        return TensorDict(results, self.batch_size)

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def make_env(make, count):
    if count == 1:
        env = make()
    else:  # Faster than TorchRL's own SerialEnv.
        env = gym.vector.SyncVectorEnv([make] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    env = GymWrapper(env, categorical_action_encoding=True)
    return (
        TransformedEnv(env, DoubleToFloat())
        if env.observation_spec["observation"].dtype == torch.float64
        else env
    )


def make_networks(algorithm, env, hidden):
    """The acting policy and the loss."""
    spec, width = env.action_spec_unbatched, env.observation_spec["observation"].shape[-1]
    on_policy, discrete = algorithm in ("ppo", "a2c"), not spec.dtype.is_floating_point
    size = spec.n if discrete else spec.shape[0]

    def mlp(inputs, outputs):
        return modules.MLP(
            inputs, int(outputs), num_cells=list(hidden), activation_class=nn.Tanh if on_policy else nn.ReLU
        )

    def stochastic(net, keys, distribution):
        head = TensorDictModule(net, ["observation"], keys)
        return modules.ProbabilisticActor(
            head,
            in_keys=keys,
            spec=spec,
            distribution_class=distribution,
            return_log_prob=on_policy or algorithm == "redq",
        )

    if on_policy:
        if discrete:
            actor = stochastic(mlp(width, size), ["logits"], torch.distributions.Categorical)
        else:
            net = nn.Sequential(mlp(width, size), AddStateIndependentNormalScale(size))
            actor = stochastic(net, ["loc", "scale"], modules.IndependentNormal)
        critic = modules.ValueOperator(mlp(width, 1))
        if algorithm == "a2c":
            return actor, objectives.A2CLoss(actor, critic)
        return actor, objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    if algorithm == "dqn":
        actor = modules.QValueActor(mlp(width, size), spec=spec)
        explore = modules.EGreedyModule(env.action_spec, eps_init=w.EPSILON, eps_end=w.EPSILON)
        return Sequential(actor, explore), objectives.DQNLoss(actor, action_space=spec)
    critic = modules.ValueOperator(mlp(width + size, 1), in_keys=["observation", "action"])
    if algorithm in ("sac", "redq", "iql", "cql"):
        net = nn.Sequential(mlp(width, 2 * size), NormalParamExtractor())
        actor = stochastic(net, ["loc", "scale"], modules.TanhNormal)
        if algorithm == "iql":
            return actor, objectives.IQLLoss(actor, critic, modules.ValueOperator(mlp(width, 1)))
        return actor, getattr(objectives, f"{algorithm.upper()}Loss")(actor, critic, action_spec=spec)
    actor = modules.Actor(nn.Sequential(mlp(width, size), nn.Tanh()))
    if algorithm == "td3":
        return actor, objectives.TD3Loss(actor, critic, action_spec=spec)
    return actor, objectives.DDPGLoss(actor, critic, delay_actor=True)


class Agent:
    def __init__(self, option, workload):
        self.workload, compiled = workload, option == "compiled"
        count = workload.num_envs
        env = Pendulum(count) if workload.in_tensors else make_env(lambda: gym.make(workload.env), count)
        with torch.device(w.DEVICE):
            policy, self.loss = make_networks(workload.algorithm, env.to(w.DEVICE), workload.hidden)
        graphs = {"mode": "reduce-overhead"} if w.DEVICE.startswith("cuda") else {}
        trained = [parameter for parameter in self.loss.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(
            trained,
            lr=torch.tensor(w.LEARNING_RATE, device=w.DEVICE),
            fused=not compiled,
            capturable=bool(graphs),
        )

        def update(batch):
            losses = self.loss(batch)
            sum(value for key, value in losses.items() if key.startswith("loss")).backward()
            if workload.epochs:
                nn.utils.clip_grad_norm_(trained, 0.5)
            optimizer.step()
            optimizer.zero_grad()

        self.update = torch.compile(update, **graphs) if compiled else update
        frames = workload.chunk if workload.epochs else workload.update_every
        self.batches = iter(
            Collector(env, policy, frames_per_batch=frames, compile_policy=compiled, device=w.DEVICE)
        )
        if workload.epochs:
            self.gae = GAE(gamma=0.99, lmbda=0.95, value_network=self.loss.critic_network, device=w.DEVICE)
            return
        if workload.algorithm == "dqn":
            self.targets = objectives.HardUpdate(self.loss, value_network_update_interval=w.TARGET_EVERY // 4)
        else:
            self.targets = objectives.SoftUpdate(self.loss, tau=0.005)
        self.replay = ReplayBuffer(
            storage=LazyTensorStorage(w.BUFFER_SIZE, device=w.DEVICE), batch_size=workload.batch_size
        )
        while len(self.replay) < w.LEARNING_STARTS:
            self.collect()

    def collect(self):
        self.rollout = next(self.batches)
        if not self.workload.epochs:
            self.replay.extend(self.rollout)
        return self.rollout.numel()

    def learn(self):
        """Returns the number of updates."""
        if not self.workload.epochs:
            self.update(self.replay.sample())
            self.targets.step()
            return 1
        with torch.no_grad():
            data = self.gae(self.rollout).reshape(-1)
        for _ in range(self.workload.epochs):
            for rows in torch.randperm(len(data), device=w.DEVICE).split(self.workload.batch_size):
                self.update(data[rows])
        return self.workload.epochs * len(data) // self.workload.batch_size


def train(option, name):
    agent = Agent(option, w.WORKLOADS[name])

    def job():
        steps = agent.collect()
        agent.learn()
        return steps

    for _ in range(1 if agent.workload.epochs else 10):  # Recompilations die down.
        job()
    return job


def update(option, algorithm):
    agent = Agent(option, w.UPDATES[algorithm])
    agent.collect()
    return agent.learn


def collect(option, kind):
    if kind == "state":
        return Agent(option, w.W1).collect
    net = nn.Sequential(w.pixel_network(), nn.Linear(w.PIXEL_FEATURES, 4))
    head = TensorDictModule(lambda frames: net(frames / 255), ["pixels"], ["logits"])
    policy = modules.ProbabilisticActor(
        head, in_keys=["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    env = make_env(w.Pixels, w.PIXELS.num_envs)
    head.in_keys = list(env.observation_spec.keys())
    batches = iter(Collector(env, policy, frames_per_batch=w.PIXELS.chunk))
    return lambda: next(batches).numel()


def estimate(option, estimator, *shape):
    """Each option is one form of the estimator: "loop" or "vectorised"."""
    rewards, values, next_values, ends = (torch.from_numpy(x)[..., None] for x in w.estimator_inputs(*shape))
    prefix = "vec_" if option == "vectorised" else ""
    name, arguments = {
        "gae": (f"{prefix}generalized_advantage_estimate", (0.95, values, next_values, rewards, ends)),
        "td_lambda": (f"{prefix}td_lambda_return_estimate", (0.95, next_values, rewards, ends)),
        "vtrace": ("vtrace_advantage_estimate", (values * 0, values * 0, values, next_values, rewards, ends)),
    }[estimator]
    return w.counted(lambda: getattr(functional, name)(0.99, *arguments))


def filled(capacity):
    observations = TensorDict(w.replay_observations(capacity + 1), [capacity + 1])
    steps = observations[:-1].set("action", torch.zeros(capacity, dtype=torch.int64))
    flags = {key: torch.zeros(capacity, dtype=torch.bool) for key in ("terminated", "truncated")}
    steps["next"] = observations[1:].update({"reward": torch.zeros(capacity), **flags})
    replay = ReplayBuffer(storage=LazyTensorStorage(capacity), batch_size=w.REPLAY_BATCH)
    replay.extend(steps)
    return replay, steps


def sample(option, capacity):
    return w.counted(filled(int(capacity))[0].sample)


def write(option, count):
    replay, steps = filled(w.WRITE_CAPACITY)
    pieces = itertools.cycle(steps[:1024].unbind(0) if count == "1" else steps[:1024].split(int(count)))
    return w.counted(lambda: (replay.add if count == "1" else replay.extend)(next(pieces)))
