"""A simulated learner whose best mix of tasks is known."""

import numpy as np

from hf_mtl.sampling import Arm, Planner, task_sampler

NAMES = "abcd"
NEEDS = np.array([0.7, 0.1, 0.1, 0.1])


def started(sampler, steps=100, seed=0, primary=NAMES, min_distinct=1):
    arms = [Arm(name, name in primary, 100, 10, source) for source, name in enumerate(NAMES)]
    planner = Planner(task_sampler(sampler), arms, by_role=False, min_distinct=min_distinct, seed=seed)
    planner.start(steps)
    return planner


def losses(counts, steps):
    """Their sum is least when the draws are in proportion to `NEEDS`."""
    return np.exp(-counts / (NEEDS * steps / 2)) * NEEDS / NEEDS.max()


def learn(planner, steps):
    """The final sum of the losses. The planner sees them, or their fall, with noise."""
    counts, noise = np.zeros(len(NAMES)), np.random.default_rng(planner.seed)
    for step in range(steps):
        plan, before = planner.plan(step), losses(counts, steps)
        counts += [plan.get(name, 0) for name in NAMES]
        fall = before - losses(counts, steps)
        seen = {name: noise.lognormal(0, 0.2) * before[NAMES.index(name)] for name in plan}
        gains = {name: noise.lognormal(0, 0.2) * fall[NAMES.index(name)] for name in plan}
        planner.record(step, plan, seen)
        if planner.signal:
            planner.feedback(plan, seen if planner.signal == "loss" else gains, dict.fromkeys(plan, 1))
    return losses(counts, steps).sum()
