"""How good a model the default run gives, beside the frozen encoder, a tuned stock `Trainer` and SetFit.

Results are kept in HF_MTL_RESULTS (by default runs/quality), so the command can be stopped and continued. Delete the
files `ours-*` there after changing hf_mtl. A task may end in a size, as in trec:300 or trec:8-shot.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import peers
from .cases import CASES, Case, Shuffled
from .command import print_table
from .ours import ours
from .results import remembered, tuned_stock

_NINE = ("trec", "sst2", "banking77", "intents", "sick", "stsb", "emotions", "slots", "entities")
_SUITES = (("slots", "sst2", "stsb", "trec"), ("banking77", "entities", "sick:300", "emotions"))
_AUXILIARIES = {"sick:300": ("stsb", "rte"), "stsb:300": ("sick", "mrpc"), "sst2:300": ("emotions",)}
_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of the default run's steps


def case(name: str, size: int | str = 1000) -> Case:
    """`name` may end in ":<size>"."""
    name, _, given = name.partition(":")
    return CASES[name].of_size((int(given) if given.isdigit() else given) or size)


class Comparison:
    """Each method gives a table's header and rows. Scores are means over the seeds."""

    def __init__(self, model: str, seeds: int, names: Sequence[str]) -> None:
        self.model, self.seeds, self.names = model, range(seeds), names

    def _cases(self, default: Sequence[str]) -> list[Case]:
        return [case(name) for name in self.names or default]

    def _mean(self, run: Callable[[int], dict[str, Any]]) -> dict[str, float]:
        results = [run(seed) for seed in self.seeds]
        return {key: float(np.mean([result[key] for result in results])) for key in results[0]}

    def _ours(self, one: Case, primary: Sequence[Case] = (), auxiliary: Sequence[Case] = (), **settings: Any) -> Any:
        def run(seed: int) -> dict[str, float]:
            result = remembered(ours, self.model, [*primary] or [one], seed, [*auxiliary], settings)
            return result[one.name] | {"seconds": result["seconds"], "steps": result["steps"]}

        return self._mean(run)

    def _peer(self, peer: Callable[..., Any], one: Case) -> dict[str, float]:
        return self._mean(lambda seed: remembered(peer, self.model, one, seed))

    def _stock(self, one: Case) -> dict[str, float]:
        return self._mean(lambda seed: tuned_stock(self.model, one, seed))

    def single(self) -> Iterator[list[Any]]:
        yield ["task", "frozen", "tuned stock", "hf_mtl", "stock, s", "hf_mtl, s"]
        for one in self._cases(_NINE):
            stock, found = self._stock(one), self._ours(one)
            yield [
                one,
                self._peer(peers.frozen, one)["test"],
                stock["test"],
                found["test"],
                stock["seconds"],
                found["seconds"],
            ]

    def soonest(self) -> Iterator[list[Any]]:
        """The shortest of five schedules that reaches the tuned stock run's validation score."""
        yield ["task", "tuned stock", "hf_mtl", "share of the default steps", "share of stock's time"]
        for one in self._cases(_NINE):
            stock, steps = self._stock(one), self._ours(one)["steps"]
            shorter = [{"max_steps": round(share * steps)} for share in _SHARES]
            for settings in ({"max_steps": 1, "learning_rate": 0.0}, *shorter, {}):
                if (found := self._ours(one, **settings))["validation"] >= stock["validation"]:
                    time = f"{found['seconds'] / stock['seconds']:.2f}"
                    yield [one, stock["test"], found["test"], f"{found['steps'] / steps:.2f}", time]
                    break
            else:
                yield [one, stock["test"], found["test"], "not reached", ""]

    def few(self) -> Iterator[list[Any]]:
        yield ["task", "frozen", "SetFit", "hf_mtl", "SetFit, s", "hf_mtl, s"]
        for one in self._cases([f"{name}:{shots}-shot" for name in ("trec", "intents", "sst2") for shots in (8, 32)]):
            setfit, found = self._peer(peers.setfit, one), self._ours(one)
            yield [
                one,
                self._peer(peers.frozen, one)["test"],
                setfit["test"],
                found["test"],
                setfit["seconds"],
                found["seconds"],
            ]

    def frozen(self) -> Iterator[list[Any]]:
        yield ["task", "frozen", "hf_mtl"]
        for one in self._cases(["banking77:8-shot", "trec:full", "banking77:full", "copa:full", "xquad:full"]):
            yield [one, self._peer(peers.frozen, one)["test"], self._ours(one)["test"]]

    def joint(self) -> Iterator[list[Any]]:
        yield ["task", "alone", "in one model of four"]
        for suite in [self.names] if self.names else _SUITES:
            together = [case(name) for name in suite]
            for one in together:
                yield [one, self._ours(one)["test"], self._ours(one, together)["test"]]

    def auxiliary(self) -> Iterator[list[Any]]:
        yield ["primary task", "alone", "with related auxiliaries", "with their labels shuffled"]
        for name in self.names or _AUXILIARIES:
            one, related = case(name), [case(other, 2000) for other in _AUXILIARIES[name]]
            helpers = (), related, [Shuffled(**vars(other)) for other in related]
            yield [one, *(self._ours(one, auxiliary=auxiliary)["test"] for auxiliary in helpers)]


def main() -> None:
    print_table(Comparison, __doc__, CASES)


if __name__ == "__main__":
    main()
