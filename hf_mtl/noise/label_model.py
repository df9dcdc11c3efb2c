"""From several sources' votes to one distribution for each unit (after Dawid and Skene 1979).

Each pair of a source and a label that it gives has one row of likelihoods. So memory grows with the votes, and not with
sources times units, or sources times classes squared.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..tasks.votes import Votes

_ROUNDS = 30
_PRIOR_ACCURACY, _PRIOR_VOTES = 0.7, 4.0  # of a source, before its votes are seen
_SMOOTHING_VOTES = 20.0  # with fewer, a source's mistakes are taken to be like the other sources'
_TELLING_VOTES = 3  # sources with fewer may cast the same ones by chance
_LEAST_EDGE = 0.05  # of a rule over guessing
_TRUSTED_WEIGHT = 10.0  # a trusted unit is certain, where the sources' agreement may be a shared mistake


def class_posterior(votes: Votes, known: Tensor, classes: int, log_text: Tensor | None = None) -> Tensor:
    """P(true class | votes) by expectation maximisation, [units, classes]; zeros for a unit without votes.

    `known` holds each unit's trusted class, or a negative number. `log_text` is log P(class | text). Both only serve
    to judge the sources: a unit's result rests on its own votes.
    """
    sources = _Sources(votes, len(known), classes)
    counts = sources.by_unit(torch.ones(len(sources.said), 1))
    trusted = known >= 0
    certain = _TRUSTED_WEIGHT * torch.eye(classes)[known[trusted]]
    # Units that rules chose say little of the classes' shares, and a model of the text has learnt those rules.
    by_annotators = (sources.by_unit(sources.is_rule[:, None].float()) == 0) & (counts > 0)
    # A vote that nothing could contradict would only confirm itself.
    contested = (counts > 1) | trusted[:, None] | (by_annotators & (log_text is not None))
    typical = (contested & by_annotators)[:, 0] | trusted

    beliefs = normalize(sources.by_unit(sources.said), p=1, dim=1)
    for _ in range(_ROUNDS):
        beliefs[trusted] = certain
        prior = normalize(beliefs[typical].sum(0) + _TRUSTED_WEIGHT, p=1, dim=0)
        evidence = sources.by_unit(sources.likelihoods(beliefs * contested, prior).log())
        guess = prior.log() if log_text is None else torch.where(by_annotators, log_text, prior.log())
        beliefs = (evidence + guess).softmax(1)
    return (evidence + prior.log()).softmax(1) * (counts > 0)


def label_set_posterior(votes: Votes, known: Tensor) -> Tensor:
    """For multi-label votes: each label of each row is a unit with two classes. NaN for a row without votes."""
    width = known.shape[1]
    units = (votes.units[:, None] * width + torch.arange(width)).flatten()
    binary = Votes(units, votes.sources.repeat_interleave(width), votes.labels.flatten().long(), votes.names)
    found = class_posterior(binary, known.nan_to_num(-1).flatten().round().long(), 2)
    applies = (found[:, 1] / found.sum(1)).view(-1, width)
    # Where no vote can be contradicted, all doubt would be the prior's, and would put every absent label at 0.3.
    is_contested = len(votes.units.unique()) < len(votes.units) or not known[votes.units].isnan().all()
    return applies if is_contested else applies.round()


class _Sources:
    """The votes, as a sparse matrix of units by pairs of a source and a label."""

    def __init__(self, votes: Votes, units: int, classes: int) -> None:
        pairs, pair = torch.unique(votes.sources * classes + votes.labels, return_inverse=True)
        self._count, self._sources, self._labels = len(votes.names), pairs // classes, pairs % classes
        self.said = torch.eye(classes)[self._labels]  # [pairs, classes]
        self.is_rule = self._of_source(torch.ones(len(pairs), 1))[:, 0] == 1
        sizes = torch.bincount(pair)
        self._coverage = sizes[:, None] / units
        # Among annotators, one with a few equal votes only looks like a rule. It counts towards their error rate.
        self._is_crowd = ~self.is_rule | ((sizes < _SMOOTHING_VOTES) & ~self.is_rule.all())
        self._shares = 1 / _copies(votes, classes)[self._sources, None]
        places = torch.stack([votes.units, pair])
        cast = torch.sparse_coo_tensor(places, torch.ones(len(pair)), (units, len(pairs)), check_invariants=True)
        self._cast, self._transposed = cast.coalesce(), cast.t().coalesce()

    def by_unit(self, values: Tensor) -> Tensor:
        """The sum of these values [pairs, …] over each unit's votes. Rules that repeat each other count once."""
        return self._cast @ (values * torch.where(self.is_rule[:, None], self._shares, 1.0))

    def _of_source(self, values: Tensor) -> Tensor:
        """For each pair, the sum over all pairs of its source."""
        return torch.zeros(self._count, values.shape[1]).index_add_(0, self._sources, values)[self._sources]

    def likelihoods(self, beliefs: Tensor, prior: Tensor) -> Tensor:
        """P(the source gives the label | true class), [pairs, classes].

        A source that gives several labels gets a confusion matrix. One that only ever gives the same label, as a rule
        does, gets a single accuracy: with more freedom, rules that overlap would define classes of their own.
        """
        said, classes = self.said, len(prior)
        counts = self._transposed @ beliefs
        seen, wrong = self._of_source(counts), (counts * (1 - said)).sum(1, keepdim=True)
        all_wrong = self._of_source(wrong)
        judged = seen.sum(1, keepdim=True)
        # A source that was seldom judged errs as often as the crowd does. Taken for worse than it is, it would lose
        # all its votes for a rare class.
        usual_error = _error_rate(wrong[self._is_crowd].sum(), counts[self._is_crowd].sum(), 1 - _PRIOR_ACCURACY)
        expected_error = torch.where(judged < _SMOOTHING_VOTES, usual_error, 1 - _PRIOR_ACCURACY)
        accuracy = 1 - _error_rate(all_wrong, judged, expected_error)

        # A rule that fires more often than its class occurs cannot be precise.
        precision = accuracy.minimum(prior[self._labels, None] / self._coverage).clamp(min=1 / classes + _LEAST_EDGE)
        of_rule = said * precision + (1 - said) * (1 - precision) / max(classes - 1, 1)

        pooled = (said[~self.is_rule].T @ counts[~self.is_rule] + _PRIOR_VOTES / classes).fill_diagonal_(0)
        mistakes = _smoothed(wrong, all_wrong, normalize(pooled, p=1, dim=0)[self._labels])
        of_annotator = _smoothed(counts, seen, said * accuracy + (1 - said) * (1 - accuracy) * mistakes)
        return torch.where(self.is_rule[:, None], of_rule, of_annotator).clamp(min=1e-9)


def _error_rate(wrong: Tensor, judged: Tensor, expected: Tensor | float) -> Tensor:
    return (wrong + expected * _PRIOR_VOTES) / (judged + _PRIOR_VOTES)


def _smoothed(count: Tensor, total: Tensor, expected: Tensor) -> Tensor:
    return (count + _SMOOTHING_VOTES * expected) / (total + _SMOOTHING_VOTES)


def _copies(votes: Votes, classes: int) -> Tensor:
    """For each source, how many sources, itself included, cast exactly its votes."""
    distinct, answers = torch.unique(votes.units * classes + votes.labels, return_inverse=True)
    codes = torch.randint(2**36, distinct.shape, generator=torch.Generator().manual_seed(0))
    digests = torch.zeros(len(votes.names), dtype=torch.int64).index_add_(0, votes.sources, codes[answers])
    _, group, sizes = torch.unique(digests, return_inverse=True, return_counts=True)
    return torch.where(torch.bincount(votes.sources, minlength=len(digests)) < _TELLING_VOTES, 1, sizes[group])
