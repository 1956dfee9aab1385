"""rejax: the environment and the learner in one compiled JAX program."""

import jax
from rejax import PPO

from timing import workloads as w

ITERATIONS = 16


def train(option, name):
    workload = w.WORKLOADS[name]
    ppo = PPO.create(
        env=workload.env,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": workload.hidden},
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_epochs=workload.epochs,
        num_minibatches=workload.chunk // workload.batch_size,
        learning_rate=w.LEARNING_RATE,
        max_grad_norm=0.5,
    )
    state = ppo.init_state(jax.random.PRNGKey(0))
    iterate = jax.jit(
        lambda state: jax.lax.fori_loop(0, ITERATIONS, lambda _, s: ppo.train_iteration(s), state)
    )

    def job():
        nonlocal state
        state = jax.block_until_ready(iterate(state))
        return ITERATIONS * workload.chunk

    return job
