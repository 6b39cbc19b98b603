"""Running the learners that suit a log. Each is imported only when it runs, since that is slow."""

from collections.abc import Callable

from qrover.logs.log import Log
from qrover.offline import learners
from qrover.offline.candidates import Proposals
from qrover.offline.confounding import check_measured, check_table
from qrover.offline.folds import grouped_folds
from qrover.offline.ordered_actions import Grouping
from qrover.offline.settings import FitSettings
from qrover.offline.table_learner import TableLearner

TABLE_FOLDS, FOLDS_IF_LARGE = 10, 5
MANY_ROWS, MANY_STATES = 1_000_000, 10_000


def propose(
    log: Log,
    discount: float,
    names: list[str],
    grouping: Grouping,
    settings: FitSettings,
    tick: Callable[..., object],
) -> Proposals:
    """What the learners with these `names` put forward, in that order. The log's actions are the groups."""
    by_table = None
    if "table" in names and not log.binning:
        large = len(log) >= MANY_ROWS or len(log.states) >= MANY_STATES
        folds = grouped_folds(
            log, settings.folds or (FOLDS_IF_LARGE if large else TABLE_FOLDS), settings.seed
        )
        table = TableLearner(log, discount, folds, grouping, settings)
        check_table(table.crossfit)
        by_table = table.propose(tick)
        if names == ["table"]:
            return by_table

    from qrover.offline.binned_learner import BinnedLearner
    from qrover.offline.tree_learner import TreeLearner

    data = learners.measured(log, discount, settings.folds, settings.seed, grouping.groups, settings.support)
    learner = (
        BinnedLearner(log, data, grouping, settings)
        if log.binning
        else TreeLearner(data, grouping.actions, settings)
    )
    found = learner.propose(tick)
    check_measured(learner.past)
    if by_table:
        return by_table._replace(
            learned=by_table.learned + found.learned, single=found.single or by_table.single
        )
    if isinstance(learner, TreeLearner) and "network" in names and not grouping.banded:
        from qrover.offline.network_learner import propose_network

        by_trees = found.learned if "trees" in names else []
        return found._replace(learned=[propose_network(learner, tick), *by_trees])
    return found
