"""Choose networks under a budget so that the tasks' losses add up to the least (Standley et al. 2020).

Twenty tasks make a million candidates, too many for one integer programme. So the linear relaxation is solved first,
bringing in candidates as its prices call for them. Those prices bound the total of any choice that includes a given
candidate, and only the candidates that could still beat the best known choice go to the integer programme.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, linprog, milp

from ..errors import UserError

_RANGE = 1e3  # losses are scaled to this, far above the solver's absolute tolerances
_TOLERANCE = 1e-6
_PER_ROUND = 40
_MOST_CANDIDATES = 1_500
_SECONDS = 60


@dataclass
class Selection:
    serving: list[int]  # the network for each task
    total: float
    gap: float  # no choice is better by more than this; 0 is proof that this one is the best


def select(costs: np.ndarray, losses: np.ndarray, budget: float) -> Selection:
    """`losses[network, task]` is infinite where a network cannot serve a task. Each task needs one that can."""
    lowest = losses.min(0)
    unit = (np.max(losses, axis=0, where=np.isfinite(losses), initial=-np.inf) - lowest).max() / _RANGE or 1.0
    excess = np.subtract(losses, lowest, order="F")
    excess /= unit
    columns, prices, reduced_costs, bound = _relax(costs, excess, budget)
    chosen, _ = _solve(costs, excess, budget, columns, np.isfinite(excess[columns]))

    slack, gap = _total(excess, chosen) - bound, 0.0
    if slack > _TOLERANCE:
        candidates = np.flatnonzero(reduced_costs <= slack)
        candidates = candidates[np.argsort(reduced_costs[candidates], kind="stable")]
        # A choice with a candidate that had to be left out is at least this much above the bound.
        reach = reduced_costs[candidates[_MOST_CANDIDATES]] if len(candidates) > _MOST_CANDIDATES else np.inf
        candidates = candidates[:_MOST_CANDIDATES]
        usable = reduced_costs[candidates, None] + np.maximum(excess[candidates] - prices, 0) <= slack + _TOLERANCE
        better, floor = _solve(costs, excess, budget, candidates, usable)
        chosen = min(chosen, better, key=lambda networks: _total(excess, networks))
        gap = _total(excess, chosen) - max(bound, min(floor, bound + reach))

    if not np.isfinite(np.min(excess[chosen], axis=0, initial=np.inf)).all():
        raise UserError(f"No choice of networks serves every task within a budget of {budget:g}. Raise the budget.")
    for network in sorted(chosen, key=lambda network: -costs[network]):
        others = [other for other in chosen if other != network]
        if _total(excess, others) <= _total(excess, chosen):
            chosen = others
    serving = np.array(chosen)[losses[chosen].argmin(0)]
    return Selection(serving.tolist(), float(losses[chosen].min(0).sum()), float(gap * unit * (gap > 1e-4)))


def _penalty(excess: np.ndarray) -> float:
    """For an unserved task: more than any full choice totals."""
    return _RANGE * (excess.shape[1] + 1)


def _total(excess: np.ndarray, networks: list[int]) -> float:
    return float(np.min(excess[networks], axis=0, initial=_penalty(excess)).sum())


def _relax(costs: np.ndarray, excess: np.ndarray, budget: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The candidates brought in, the tasks' prices, each candidate's reduced cost, and a bound on every total."""
    columns = np.zeros(0, dtype=np.int64)
    while True:
        objective, limits, upper, served = _programme(costs, excess, budget, columns, np.isfinite(excess[columns]))
        solved = linprog(objective, limits, upper, served, np.ones(excess.shape[1]))
        prices, budget_price = solved.eqlin.marginals, -solved.ineqlin.marginals[0]
        reduced_costs = np.where(costs <= budget + _TOLERANCE, budget_price * costs, np.inf)
        for price, column in zip(prices, excess.T, strict=True):
            reduced_costs -= np.maximum(price - column, 0)
        wanted = np.setdiff1d(np.flatnonzero(reduced_costs < -_TOLERANCE), columns, assume_unique=True)
        if not len(wanted):
            return columns, prices, reduced_costs, solved.fun
        columns = np.concatenate([columns, wanted[np.argsort(reduced_costs[wanted])[:_PER_ROUND]]])


def _solve(
    costs: np.ndarray, excess: np.ndarray, budget: float, columns: np.ndarray, usable: np.ndarray
) -> tuple[list[int], float]:
    """The best choice among `columns` that was found in the time allowed, and a bound on the total of any."""
    objective, limits, upper, served = _programme(costs, excess, budget, columns, usable)
    solved = milp(
        objective,
        integrality=np.arange(len(objective)) < len(columns),
        bounds=(0, 1),
        constraints=[LinearConstraint(limits, ub=upper), LinearConstraint(served, 1, 1)],
        options={"mip_rel_gap": 0, "time_limit": _SECONDS},
    )
    if solved.x is None:
        return [], -np.inf
    return columns[solved.x[: len(columns)] > 0.5].tolist(), solved.fun if solved.success else solved.mip_dual_bound


def _programme(
    costs: np.ndarray, excess: np.ndarray, budget: float, columns: np.ndarray, usable: np.ndarray
) -> tuple[np.ndarray, Any, np.ndarray, Any]:
    """The variables are: a network is kept; a network serves a task; a task goes unserved."""
    (networks, tasks), count, width = usable.nonzero(), len(columns), excess.shape[1]
    objective = np.r_[np.zeros(count), excess[columns[networks], tasks], np.full(width, _penalty(excess))]
    variables = sparse.eye_array(len(objective), format="csr")
    kept, serves, unserved = variables[:count], variables[count:-width], variables[-width:]
    limits = sparse.vstack([sparse.csr_array(costs[None, columns]) @ kept, serves - kept[networks]])
    served = sparse.eye_array(width, format="csr")[tasks].T @ serves + unserved
    return objective, limits, np.r_[budget, np.zeros(len(tasks))], served
