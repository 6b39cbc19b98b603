"""Gradient-boosted trees on the rows of a log, grown by LightGBM and kept as NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from qrover.core.arrays import Array, Floats, Indices
from qrover.core.serialization import JsonObject
from qrover.policies.features import Features
from qrover.policies.trees import BINS, BLANK, MOST_LEAVES, Ensemble, Quantiser

SAMPLE_ROWS = 50_000  # that place the edges of the bins
PATIENCE = 3  # rounds without a better fit to the validation rows, before early stopping
# One thread each, since the folds run side by side, and so that no result depends on the number of cores.
FIXED = {"num_threads": 1, "deterministic": True, "force_col_wise": True, "verbosity": -1}
BINNING = {"max_bin": BINS, "min_data_in_bin": 1, "feature_pre_filter": False}


def quantiser_for(features: Features, points: Floats) -> Quantiser:
    """Equally full bins for measurements, and a bin for each of the commonest labels."""
    pairs = list(zip(features.labels, points.T, strict=True))
    edges = tuple(None if labels else _edges(cells) for labels, cells in pairs)
    return Quantiser(edges, tuple(_ranks(cells, len(labels)) if labels else None for labels, cells in pairs))


def _edges(cells: Floats) -> Floats:
    """Each lies midway between two values of the log, where rounding cannot move one across it."""
    cells = cells[:: 1 + len(cells) // SAMPLE_ROWS]
    values, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
    cuts = np.arange(len(values) - 1)
    if len(values) > BLANK:
        shares = np.arange(1, BLANK) / BLANK
        cuts = np.unique(counts.cumsum().searchsorted(shares * counts.sum()).clip(max=len(values) - 2))
    return values[cuts] / 2 + values[cuts + 1] / 2


def _ranks(cells: Floats, labels: int) -> Indices:
    """The bin of each label, and last that of an unseen one. The rarest share the blank bin."""
    commonest_first = np.argsort(-np.bincount(cells.astype(int), minlength=labels + 1), kind="stable")
    return np.minimum(commonest_first.argsort(), BLANK).astype(np.uint8)


class BoostingData:
    """The rows of a log, whose bins are `codes`, as LightGBM holds them."""

    def __init__(self, quantiser: Quantiser, codes: Array) -> None:
        self.quantiser, self._cells = quantiser, np.where(codes == BLANK, np.float32(np.nan), codes).copy("C")
        self._labelled = [column for column, ranks in enumerate(quantiser.ranks) if ranks is not None]
        self._bins = self._dataset(self._cells[:: 1 + len(codes) // SAMPLE_ROWS], None)

    def on(self, rows: Indices, validation: Indices) -> "TreeRegression":
        """A regression that grows trees on some `rows`, and stops early by the `validation` rows."""
        datasets = [self._dataset(self._cells[each], self._bins) for each in (rows, validation) if len(each)]
        return TreeRegression(rows, validation, datasets)

    def _dataset(self, cells: Array, bins: lightgbm.Dataset | None) -> lightgbm.Dataset:
        labelled, settings = self._labelled, FIXED | BINNING
        return lightgbm.Dataset(
            cells, reference=bins, categorical_feature=labelled, params=settings
        ).construct()


class TreeRegression(NamedTuple):
    """Grows trees on some rows, and keeps as many as best fit the `validation` rows. That may be none."""

    rows: Indices
    validation: Indices
    datasets: list[lightgbm.Dataset]

    def fit(
        self,
        target: Array,
        settings: Mapping[str, Any],
        weight: Floats | None = None,
        start: Floats | None = None,
    ) -> Ensemble:
        """`target` and `weight` have a cell for each row of the log, and `settings` are LightGBM's.

        The trees add to `start`, a constant for each output, or else to 0.
        """
        start = np.zeros(1) if start is None else start
        if len(self.datasets) < 2:
            return Ensemble.constant(start)
        for dataset, rows in zip(self.datasets, (self.rows, self.validation), strict=True):
            dataset.set_label(target[rows].astype(np.float32))
            dataset.set_weight(None if weight is None else weight[rows].astype(np.float32))
            if len(start) > 1:
                dataset.set_init_score(np.tile(start, (len(rows), 1)))
        training, validation = self.datasets
        booster = lightgbm.Booster(FIXED | BINNING | {"boost_from_average": False, **settings}, training)
        booster.add_valid(validation, "validation")

        def validation_loss() -> float:
            ((_, _, loss, *_),) = booster.eval_valid()
            return loss

        losses = [validation_loss()]
        for _ in range(settings["num_iterations"]):
            if booster.update():  # no leaf could be split
                break
            losses.append(validation_loss())
            if len(losses) - np.argmin(losses) > PATIENCE:
                break
        best = int(np.argmin(losses))
        return _ensemble(booster.dump_model(best)["tree_info"] if best else [], start)

    def fit_scaled(
        self,
        target: Floats,
        centre: float,
        unit: float,
        settings: Mapping[str, Any],
        weight: Floats | None = None,
    ) -> Ensemble:
        """The same for one output, fitted as (target - centre) / unit, since LightGBM rounds to float32."""
        trees = self.fit((target - centre) / unit, settings, weight)
        return Ensemble.sum([trees, Ensemble.constant(np.array([centre / unit]))], unit)


def _ensemble(trees: list[JsonObject], intercept: Floats) -> Ensemble:
    """From the trees of `Booster.dump_model`, which take turns among the outputs."""
    grown = [tree for tree in trees if tree["num_leaves"] > 1]
    if not grown:
        return Ensemble.constant(intercept)
    values, splits = np.zeros((len(grown), MOST_LEAVES)), []

    def leaves_under(node: JsonObject, tree: int) -> int:
        if "leaf_index" in node:
            values[tree, node["leaf_index"]] = node["leaf_value"]
            return 1 << node["leaf_index"]
        left, right = leaves_under(node["left_child"], tree), leaves_under(node["right_child"], tree)
        splits.append((tree, node["split_feature"], left, right, _bins_on_the_left(node)))
        return left | right

    for number, tree in enumerate(grown):
        leaves_under(tree["tree_structure"], number)
    split_tree, column, left, right, bins = zip(*splits, strict=True)
    packed = b"".join(each.to_bytes(BINS // 8) for each in bins)
    return Ensemble(
        intercept=intercept,
        output=np.array([tree["tree_index"] % len(intercept) for tree in grown], np.int32),
        leaf_values=values,
        tree=np.array(split_tree, np.int32),
        column=np.array(column, np.int32),
        goes_left=np.frombuffer(packed, np.uint8).reshape(len(bins), -1),
        leaves=np.column_stack([left, right]).astype(np.uint16),
    )


def _bins_on_the_left(split: JsonObject) -> int:
    """A bit for each bin, from bin 0 in the highest place to the blank one in the lowest."""
    if split["decision_type"] == "==":
        return sum(1 << BLANK - int(label) for label in str(split["threshold"]).split("||"))
    count = int(min(split["threshold"] + 1, BLANK))
    return ((1 << count) - 1 << BINS - count) | split["default_left"]
