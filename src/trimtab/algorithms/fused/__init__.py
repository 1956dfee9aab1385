"""PPO on the default MLPs, as Numba kernels: the one place where an update is defined a second time.

It needs no C++ compiler, and one compilation serves every shape. `PPOLearner.update` and `TorchActor` remain
the definitions: each run's first call is compared with them, and so are many cases in the tests.
"""

__all__: list[str] = []
