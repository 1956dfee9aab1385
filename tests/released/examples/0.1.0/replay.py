import gymnasium as gym
from trimtab.replay import Prioritized, ReplayBuffer, Slices

env = gym.make("CartPole-v1")
buffer = ReplayBuffer(
    env.observation_space, env.action_space, 10_000, sampler=Prioritized(), n_step=3, gamma=0.99
)
observation, _ = env.reset(seed=0)
for _ in range(500):
    action = env.action_space.sample()
    following, reward, terminated, truncated, _ = env.step(action)
    buffer.add(observation, action, reward, following, terminated, truncated)
    observation = env.reset()[0] if terminated or truncated else following

batch = buffer.sample(64)
values = batch.next_observations[:, 0]  # stands in for your value function
targets = batch.rewards + batch.discounts * values
buffer.update_priorities(batch.indices, abs(targets))


sequences = ReplayBuffer(env.observation_space, env.action_space, 1000, sampler=Slices(4))
observations = [env.observation_space.sample() for _ in range(11)]
sequences.extend(observations[:-1], [0] * 10, [1.0] * 10, observations[1:])
assert sequences.sample(8).observations.shape == (8, 4, 4)


buffer.save("experience")
restored = ReplayBuffer.load("experience")
assert (restored.sample(8).indices == buffer.sample(8).indices).all()
