"""A Dict observation with a mask and a label, and a mixed action: train, evaluate, reload, export."""

import gymnasium as gym
import numpy as np
import onnxruntime
from gymnasium import spaces

import trimtab as tt


class Inventory(gym.Env):
    """Four weeks in a shop. Each morning, choose a supplier and an amount; then customers come."""

    DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
    DEMAND = (5, 5, 7, 9, 18, 26, 14)
    # Suppliers: nobody, a dear one next door, and a wholesaler who is shut at weekends and on some weekdays.
    UNIT_COST, DELIVERY_FEE = (0, 4, 2), (0, 0, 10)
    PRICE, STORAGE_COST = 5, 0.3

    observation_space = spaces.Dict(
        stock=spaces.Box(0, np.inf, (1,)),
        weekday=spaces.Discrete(7, start=1),
        action_mask=spaces.MultiBinary(3),
        label=spaces.Text(3),
    )
    action_space = spaces.Dict(supplier=spaces.Discrete(3), amount=spaces.Box(0, 60, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 10.0
        return self.observe(), {}

    def step(self, action):
        supplier = action["supplier"]
        assert self.open[supplier], "that supplier is shut"
        bought = float(action["amount"][0]) if supplier else 0.0
        sold = min(self.stock + bought, self.np_random.poisson(self.DEMAND[self.day % 7]))
        self.day, self.stock = self.day + 1, self.stock + bought - sold
        costs = (
            self.UNIT_COST[supplier] * bought + self.DELIVERY_FEE[supplier] + self.STORAGE_COST * self.stock
        )
        return self.observe(), self.PRICE * sold - costs, False, self.day == 28, {}

    def observe(self):
        weekday = self.day % 7
        self.open = np.array([1, 1, weekday < 5 and self.np_random.random() < 0.8], np.int8)
        stock = np.array([self.stock], np.float32)
        return {"stock": stock, "weekday": weekday + 1, "action_mask": self.open, "label": self.DAYS[weekday]}

    @staticmethod
    def reorder_rule(observation):
        """Below 40, fill up to 60 wholesale, or else to 10 next door. A grid search chose the levels."""
        stock = observation["stock"]
        supplier, level = (2, 60) if observation["action_mask"][2] and stock[0] < 40 else (1, 10)
        return {"supplier": supplier, "amount": (level - stock).clip(0, 60)}


algorithm = tt.PPO(gae_lambda=0.6, initial_log_std=-1)
with tt.Trainer(Inventory, algorithm, run_dir="runs/inventory", resume=True) as trainer:
    print("agent: ", agent := trainer.fit(steps=50_000).evaluate(episodes=100))
print("rule:  ", rule := tt.evaluate(Inventory.reorder_rule, Inventory, episodes=100))
policy = tt.load_policy("runs/inventory")
policy.export_onnx("inventory.onnx")
today, _ = Inventory().reset(seed=1)
inputs = {f"observation/{key}": np.array([today[key]]) for key in ("stock", "weekday", "action_mask")}
print("policy:", policy.act(today))
print("onnx:  ", onnxruntime.InferenceSession("inventory.onnx").run(None, inputs))
