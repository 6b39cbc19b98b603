"""Models from arrays, dense or sparse: by state and action, or by pair."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core import concurrency
from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.assemble import MAX_STATES, RawModel, real_array, select_rows
from qrover.mdp.dynamics import Dynamics, Outcomes
from qrover.mdp.endpoints import declared_terminal, refuse_dead_ends

SHARED_FROM = 25_000_000  # transitions, or 300 MB, from which a sparse P is not copied unless that is asked

# P and R are typed `Any`: they may be nested lists, arrays, SciPy's sparse matrices, or lists of those.


def read_pairs(states: Any, actions: Any, P: Any, R: Any, terminal: object, cost: bool) -> RawModel:
    P = P if is_sparse(P) else real_array(P, "P")
    if P.ndim != 2:
        raise InputError(
            f"P must have a row for each pair and a column for each state, not the shape {P.shape}."
        )
    pairs, state_count = P.shape
    state = _state_positions(states, "states", pairs, state_count)
    action, labels = _action_positions(actions, pairs)
    raw = _with_transitions(Labels.of(state_count), labels, state, action, P, cost)
    R = R if is_sparse(R) else real_array(R, "R")
    if R.shape == (pairs,) and not is_sparse(R):
        raw = replace(raw, row_reward=R.copy())
    elif R.shape == P.shape:
        raw = replace(raw, reward=_at_outcomes(R, raw))
    else:
        raise InputError(f"R must have the shape {(pairs,)}, or {P.shape} like P, not {R.shape}.")
    return raw if terminal is None else _without_terminal_rows(raw, terminal)


def check_dead_ends(raw: RawModel, terminal: object, dynamics: Dynamics) -> None:
    """Run on the checked layout, whose next states are known to exist."""
    if not (has_action := ~dynamics.is_terminal()).all():
        declared = declared_terminal(terminal, raw.states, has_action)
        refuse_dead_ends(raw.states, has_action, declared, dynamics.next_state)


def _without_terminal_rows(raw: RawModel, terminal: object) -> RawModel:
    """The model without the rows of the states declared terminal."""
    has_action = np.zeros(len(raw.states), bool)
    has_action[raw.state] = True
    ends = declared_terminal(terminal, raw.states, has_action)[raw.state]
    return select_rows(raw, np.flatnonzero(~ends)) if ends.any() else raw


def read_arrays(
    P: Any, R: Any, layout: str | None, allowed: object, terminal: object, cost: bool
) -> RawModel:
    P, state_count, action_count, layout = _as_matrix(P, layout)
    row = np.arange(state_count * action_count)
    state, action = divmod(row, action_count) if layout == "SAS" else divmod(row, state_count)[::-1]
    raw = _with_transitions(Labels.of(state_count), Labels.of(action_count), state, action, P, cost)
    raw, state_reward = _with_rewards(raw, R, layout)
    kept = _allowed_pairs(allowed, state_count, action_count)[state, action]
    infinitely_bad = np.zeros(len(kept), bool)
    if raw.row_reward is not None and state_reward is None:
        infinitely_bad = kept & (raw.row_reward == (np.inf if cost else -np.inf))
    kept &= ~infinitely_bad
    filled = np.diff(raw.row_start) > 0
    has_action = np.bincount(state[kept & filled], minlength=state_count) > 0
    going_on = ~declared_terminal(terminal, raw.states, has_action)[state]
    kept &= going_on
    if (empty := kept & ~filled).any():
        raise raw.refuse(
            int(empty.argmax()),
            "the probabilities for {} add up to 0, not 1. To forbid the action, pass allowed=; "
            "if the state ends the episode, list it in terminal=.",
        )
    _refuse_infeasible_states(raw, kept, state[infinitely_bad & going_on & ~has_action[state]])
    if state_reward is not None:
        raw = replace(
            raw, terminal_value=np.where(np.bincount(state[kept], minlength=state_count), 0, state_reward)
        )
    order = row if layout == "SAS" else row.reshape(action_count, state_count).T.ravel()
    return raw if layout == "SAS" and kept.all() else select_rows(raw, order[kept[order]])


def _refuse_infeasible_states(raw: RawModel, kept: Flags, infeasible: Indices) -> None:
    """A state whose every action is infinitely bad would pass for an ending, and so for a free way out."""
    if not len(infeasible):
        return
    if (reached := np.isin(raw.next_state, infeasible) & kept.repeat(np.diff(raw.row_start))).any():
        outcome, worst = int(reached.argmax()), "cost of inf" if raw.cost else "reward of -inf"
        raise raw.refuse(
            raw.row_of(outcome),
            f"{{}} leads to state {raw.next_state[outcome]}, where every action has a {worst}. Forbid the "
            "actions that lead there or, if the state ends the episode, list it in terminal=.",
        )


def is_sparse(matrix: object) -> bool:
    return hasattr(matrix, "tocsr")  # asking SciPy would import it


def _is_sparse_list(matrices: Any) -> bool:
    listed = isinstance(matrices, list | tuple) or (
        isinstance(matrices, np.ndarray) and matrices.dtype == object
    )
    return listed and any(map(is_sparse, matrices))


def _stack(matrices: Any, name: str) -> Any:
    from scipy import sparse

    blocks = [sparse.csr_array(each) for each in matrices]
    if len(shapes := {block.shape for block in blocks}) > 1 or blocks[0].ndim != 2:
        raise InputError(f"the matrices of {name} must have one shape, not {sorted(shapes)}.")
    return sparse.vstack(blocks, format="csr")


def _as_matrix(P: Any, layout: str | None) -> tuple[Any, int, int, str]:
    """P with its first two axes joined; the numbers of states and actions; the layout."""
    if layout not in (None, "SAS", "ASS"):
        raise InputError(
            f'layout must be "SAS" (state, action, next state) or "ASS", not {short_repr(layout)}.'
        )
    if listed := _is_sparse_list(P):
        flat = _stack(P, "P")
        shape = (len(P), flat.shape[0] // len(P), flat.shape[1])
    else:
        flat = P if is_sparse(P) else real_array(P, "P")
        shape = flat.shape
    if len(shape) != 3 or 0 in shape:
        raise InputError(
            f"P must have the shape (S, A, S) or (A, S, S), not {shape}. "
            "For a row for each (state, action), use MDP.from_pairs."
        )
    fits = [name for name, axis in (("ASS", 1), ("SAS", 0)) if shape[axis] == shape[2]]
    if layout is None and len(fits) == 2 and shape[0] > 1 and not listed:
        raise InputError(
            f'P has the shape {shape}, which reads both ways. Pass layout="SAS" for P[state, action, next '
            'state] or layout="ASS" for P[action, state, next state].'
        )
    if not fits or layout not in (None, *fits):
        raise InputError(f"P has the shape {shape}, which does not fit the layout {layout or 'SAS or ASS'}.")
    layout = layout or fits[0]
    return flat.reshape((-1, shape[2])), shape[2], shape[layout == "SAS"], layout


def _with_transitions(
    states: Labels, actions: Labels, state: Indices, action: Indices, P: Any, cost: bool
) -> RawModel:
    """A model with a row for each row of P, and no rewards yet."""
    row_start, next_state, probability = _sparse_rows(P)
    return RawModel(
        states=states,
        actions=actions,
        state=state,
        action=action,
        row_start=row_start,
        next_state=next_state,
        probability=probability,
        cost=cost,
    )


def _sparse_rows(P: Any) -> tuple[Indices, Indices, Floats]:
    if not is_sparse(P):
        flat = np.flatnonzero(P != 0)
        starts = flat.searchsorted(np.arange(P.shape[0] + 1) * P.shape[1])
        return starts, flat % max(P.shape[1], 1), P.ravel()[flat]
    P = P.tocsr()
    starts, size = P.indptr, P.indptr[-1]
    if starts[0] != 0 or size > min(len(P.data), len(P.indices)) or (starts[1:] < starts[:-1]).any():
        raise InputError("P is not a valid sparse matrix: its indptr must rise from 0 to its length.")
    wide = P.indices.dtype.itemsize > 4 and size  # narrowing must not turn a wild index into a valid one
    if wide and int(P.indices[:size].view(np.uint64).max()) > MAX_STATES:
        raise InputError("P is not a valid sparse matrix: it has a column index beyond its shape.")
    return starts.astype(np.int64), P.indices[:size], real_array(P.data[:size], "P")


def _with_rewards(raw: RawModel, R: Any, layout: str) -> tuple[RawModel, Floats | None]:
    """The model with its rewards, and those of the states where they are given as R(s)."""
    state_count, action_count = len(raw.states), len(raw.actions)
    full = (
        (state_count, action_count, state_count)
        if layout == "SAS"
        else (action_count, state_count, state_count)
    )
    if _is_sparse_list(R):
        shape = (len(R), *np.shape(R[0]))
        R = _stack(R, "R")
    else:
        R = R if is_sparse(R) and R.ndim == 3 else real_array(R.toarray() if is_sparse(R) else R, "R")
        shape = R.shape
    if shape == (state_count,):
        return replace(raw, row_reward=R[raw.state]), R
    if shape == (state_count, action_count) or (shape == (action_count, state_count) and layout == "ASS"):
        return replace(
            raw, row_reward=(R if shape == (state_count, action_count) else R.T)[raw.state, raw.action]
        ), None
    if shape == full:
        return replace(raw, reward=_at_outcomes(R.reshape((-1, state_count)), raw)), None
    raise InputError(
        f"R must have the shape {(state_count,)} for R(s), {(state_count, action_count)} for R(s, a) "
        f"or {full} like P, not {shape}."
    )


def _at_outcomes(R: Any, raw: RawModel) -> Floats:
    """The entries of a matrix where P has its own."""
    row = np.repeat(np.arange(len(raw.state)), np.diff(raw.row_start))
    column = np.clip(raw.next_state, 0, len(raw.states) - 1)  # one out of range is refused later
    return (
        real_array((R.tocsr() if is_sparse(R) else R)[row, column], "R").ravel() if len(row) else np.empty(0)
    )


def _allowed_pairs(allowed: object, state_count: int, action_count: int) -> Flags:
    if allowed is None:
        return np.ones((state_count, action_count), bool)
    if (flags := real_array(allowed, "allowed")).shape != (state_count, action_count):
        raise InputError(
            f"allowed must have the shape {(state_count, action_count)}, states by actions, "
            f"not {flags.shape}."
        )
    return flags != 0


def _check_one_for_each_pair(values: Any, name: str, pairs: int) -> None:
    if not hasattr(values, "__len__") or len(values) != pairs or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} must have one item for each of the {pairs:,} rows of P.")


def _state_positions(values: Any, name: str, pairs: int, state_count: int) -> Indices:
    _check_one_for_each_pair(values, name, pairs)
    codes: Array = (
        values if getattr(values, "dtype", None) in (np.int32, np.int64) else real_array(values, name)
    )
    if pairs and not (
        codes.min() >= 0 and codes.max() < state_count and (codes.dtype != float or (codes % 1 == 0).all())
    ):
        row = int(np.argmin((codes >= 0) & (codes < state_count) & (codes % 1 == 0)))
        raise InputError(
            f"{name}[{row}] is {codes[row]:g}, but P has columns for the states 0 to {state_count - 1}."
        )
    return np.asarray(codes, np.int64)


def _action_positions(actions: Any, pairs: int) -> tuple[Indices, Labels]:
    """Small whole numbers stand for themselves. Anything else is a label."""
    _check_one_for_each_pair(actions, "actions", pairs)
    if not isinstance(actions, np.ndarray) and all(isinstance(x, int | np.integer) for x in actions):
        actions = np.array(actions, np.int64)
    if isinstance(actions, np.ndarray) and actions.dtype.kind in "iu":
        most = int(actions.max(initial=0))
        if actions.min(initial=0) >= 0 and most < max(pairs, 256):
            return actions.astype(np.int32), Labels.of(most + 1)
        distinct, codes = np.unique(actions, return_inverse=True)
        return codes, Labels(distinct)
    items = actions.tolist() if isinstance(actions, np.ndarray) else actions
    try:
        labels = Labels(dict.fromkeys(items))
    except TypeError as error:
        raise InputError(f"actions must be hashable, such as numbers, text or tuples: {error}.") from error
    return labels.find_all(items), labels


def copied_transitions(model: RawModel | Outcomes) -> tuple[Indices, Floats]:
    """New arrays for `next_state` and `probability`, which keep a model apart from the user's sparse P."""
    count = len(model.probability)
    next_state, probability = np.empty(count, np.int32), np.empty(count)

    def copy(first: int, last: int) -> None:
        next_state[first:last] = model.next_state[first:last]
        probability[first:last] = model.probability[first:last]

    # The copy can take half as long as solving the model, so every core takes a part.
    concurrency.map_ranges(copy, count, concurrency.threads_for(count))
    return next_state, probability


def with_own_transitions(raw: RawModel) -> RawModel:
    next_state, probability = copied_transitions(raw)
    return replace(raw, next_state=next_state, probability=probability)


def checksum(outcomes: Outcomes) -> int:
    """A number that changes with any next state or probability, to tell if a shared P has been edited."""
    from qrover.mdp import kernels

    def job(first: int, last: int) -> int:
        bits = outcomes.probability[first:last].view(np.uint64)
        return int(kernels.checksum(outcomes.next_state[first:last], bits))

    return hash(tuple(concurrency.map_ranges(job, len(outcomes.probability), 16)))
