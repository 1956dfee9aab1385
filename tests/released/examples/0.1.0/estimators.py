from trimtab.functional import gae

advantages = gae(
    rewards=[1, 1, 1],
    values=[2, 2, 100],
    next_values=[2, 4, 6],
    terminated=[False, False, False],
    truncated=[False, True, False],
    gamma=0.9,
    lam=0.8,
)
assert advantages.round(3).tolist() == [2.672, 2.6, -93.6]
