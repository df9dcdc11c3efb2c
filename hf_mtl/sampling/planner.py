"""Decide which tasks supply each step's rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import UserError
from .base import Arm, TaskSampler
from .draw_log import Draw
from .pool import TaskPool

SEED_DOMAIN = 0x706C616E  # keeps these draws independent of others made from the run's seed


class Planner:
    """Runs one copy of `sampler` over all tasks or, if `by_role`, one per role. `min_distinct` is 1 or 2."""

    def __init__(
        self, sampler: TaskSampler, arms: Sequence[Arm], *, by_role: bool, min_distinct: int, seed: int
    ) -> None:
        sampler.check(arms)
        self.sampler, self.arms, self.seed = sampler, tuple(arms), seed
        self._members: dict[str, list[Arm]] = {}
        self._always: dict[str, int] = {}
        for arm in arms:
            if sampler.takes_all or (sampler.takes_primaries and arm.primary):
                self._always[arm.name] = 1
            else:
                role = "primary" if arm.primary else "auxiliary"
                self._members.setdefault(role if by_role or sampler.takes_primaries else "trained", []).append(arm)
        # Two pools, or a pool and a task in every step, already give two distinct tasks.
        self._distinct = min_distinct > 1 and len(self._members) == 1 and not self._always
        self.start(total_steps=1)  # the run's length depends on the initial policy, so it is not known yet
        self.steps_per_epoch = self._steps_per_epoch()
        self.signal = sampler.signal if any(pool.has_choice for pool in self._pools.values()) else None
        self.notes = [
            f"Sampler {sampler.name!r} has nothing to choose among the {label} tasks: "
            f"every step takes {' and '.join(pool.names)}."
            for label, pool in self._pools.items()
            if not pool.has_choice
        ]

    def start(self, total_steps: int) -> None:
        """Reset the policies for a run of this length."""
        self.draws: list[Draw] = []
        self._pools = {
            label: TaskPool(self.sampler, arms, self._distinct, total_steps) for label, arms in self._members.items()
        }

    def plan(self, step: int) -> dict[str, int]:
        """The number of draws of each drawn task. Depends only on the seed, the step and the policies' state."""
        generator = np.random.default_rng([SEED_DOMAIN, self.seed, step])
        counts = {name: count for pool in self._pools.values() for name, count in pool.draw(generator).items()}
        counts |= self._always
        return {arm.name: counts[arm.name] for arm in self.arms if arm.name in counts}

    def record(self, step: int, plan: Mapping[str, int], losses: Mapping[str, float]) -> None:
        """Add the latest plan to `draws`. Call before `feedback`, which changes the probabilities."""
        shares = self.probabilities()
        self.draws += [Draw(step, name, plan[name], shares.get(name, 1.0), loss) for name, loss in losses.items()]

    def feedback(self, plan: Mapping[str, int], progress: Mapping[str, float], longest: Mapping[str, int]) -> None:
        """Report on the latest plan. A task whose progress is missing or not finite earns nothing."""
        for pool in self._pools.values():
            pool.feedback(plan, progress, longest)

    def probabilities(self) -> dict[str, float]:
        """Each task's expected part of its pool's next draws."""
        return {
            name: share
            for pool in self._pools.values()
            for name, share in zip(pool.names, pool.shares().tolist(), strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        return {label: pool.policy.state_dict() for label, pool in self._pools.items()} | {"draws": list(self.draws)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call after `start`."""
        self.draws = [Draw(*draw) for draw in state["draws"]]
        for label, pool in self._pools.items():
            pool.policy.load_state_dict(state[label])

    def _steps_per_epoch(self) -> int:
        sources: dict[int, list[Arm]] = {}
        for arm in self.arms:
            if arm.primary:
                sources.setdefault(arm.source, []).append(arm)
        pool = self._pools.get("primary") or self._pools.get("trained")
        rows, rows_per_step = 0, 0.0
        for arms in sources.values():
            batches = pool.expected_batches([arm.name for arm in arms]) if pool else 1
            rows += max(arm.rows or 1 for arm in arms)
            rows_per_step += batches * max(arm.batch_rows for arm in arms)
        if rows_per_step < 1e-9:
            raise UserError(f"Sampler {self.sampler.name!r} never draws a primary task. Give one a larger share.")
        return math.ceil(round(rows / rows_per_step, 6))  # rounding error must not add a step
