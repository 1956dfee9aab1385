import trimtab as tt
from mpe2 import simple_spread_v3

algorithm = tt.PPO(central_critic=True)
with tt.Trainer(simple_spread_v3.parallel_env, algorithm, run_dir="runs/team") as trainer:
    trainer.fit(1000)  # It needs some hundreds of thousands.
    print(trainer.evaluate(episodes=2).means())  # return, and return/agent_0 to return/agent_2

policy = tt.load_policy("runs/team", agent="agent_0")  # An ordinary Policy
observations, infos = simple_spread_v3.parallel_env().reset(seed=0)
print(policy.act(observations["agent_0"]))


import trimtab as tt
from pettingzoo.classic import tictactoe_v3


def first_free(observation, mask):
    return mask.argmax()


with tt.Trainer(tictactoe_v3.env, tt.PPO(), self_play=True) as trainer:
    trainer.fit(2000)
    print(trainer.evaluate(episodes=20).means()["won"])  # Against random play, in either seat
    print(trainer.evaluate(opponents={"player_2": first_free}))
