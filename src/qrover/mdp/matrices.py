"""Drafts from arrays: dense or sparse, by state and action or by pair."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.mdp.assemble import MAX_STATES, Draft, select_rows
from qrover.mdp.start import numbers
from qrover.mdp.terminal import declared_terminal, refuse_dead_ends

Rows = tuple[Indices, Indices, Floats]  # row_start, next_state, probability


def pairs_draft(states: Any, actions: Any, P: Any, R: Any, terminal: Any, cost: bool) -> Draft:
    P = P if is_sparse(P) else numbers(P, "P")
    if P.ndim != 2:
        raise InputError(
            f"P must have a row for each pair and a column for each state, not the shape {P.shape}."
        )
    pairs, count = P.shape
    state = _codes(states, "states", pairs, count)
    action, labels = _actions(actions, pairs)
    draft = Draft(Labels.of(count), labels, state, action, *_sparse_rows(P), cost=cost)
    R = R if is_sparse(R) else numbers(R, "R")
    if R.shape == (pairs,) and not is_sparse(R):
        draft = replace(draft, row_reward=R.copy())
    elif R.shape == P.shape:
        draft = replace(draft, reward=_at_outcomes(R, draft))
    else:
        raise InputError(f"R must have the shape {(pairs,)}, or {P.shape} like P, not {R.shape}.")
    return draft if terminal is None else with_terminal(draft, terminal)


def check_dead_ends(draft: Draft, terminal: Any, state_start: Indices, next_state: Indices) -> None:
    """Run on the checked layout, whose next states are known to exist."""
    if not (acts := state_start[1:] > state_start[:-1]).all():
        refuse_dead_ends(draft.states, acts, declared_terminal(terminal, draft.states, acts), next_state)


def with_terminal(draft: Draft, terminal: Any) -> Draft:
    """The draft without the rows of the states declared terminal."""
    acts = np.zeros(len(draft.states), bool)
    acts[draft.state] = True
    ends = declared_terminal(terminal, draft.states, acts)[draft.state]
    return select_rows(draft, np.flatnonzero(~ends)) if ends.any() else draft


def arrays_draft(P: Any, R: Any, layout: str | None, allowed: Any, terminal: Any, cost: bool) -> Draft:
    P, count, width, layout = _stacked(P, layout)
    row = np.arange(count * width)
    state, action = divmod(row, width) if layout == "SAS" else divmod(row, count)[::-1]
    draft = Draft(Labels.of(count), Labels.of(width), state, action, *_sparse_rows(P), cost=cost)
    draft, state_reward = _with_rewards(draft, R, layout)
    kept = _allowed(allowed, count, width)[state, action]
    ruinous = np.zeros(len(kept), bool)
    if draft.row_reward is not None and state_reward is None:
        ruinous = kept & (draft.row_reward == (np.inf if cost else -np.inf))
    kept &= ~ruinous
    filled = np.diff(draft.row_start) > 0
    acts = np.bincount(state[kept & filled], minlength=count) > 0
    going_on = ~declared_terminal(terminal, draft.states, acts)[state]
    kept &= going_on
    if (empty := kept & ~filled).any():
        raise draft.refuse(
            int(empty.argmax()),
            "the probabilities for {} add up to 0, not 1. To forbid the action, pass allowed=; "
            "if the state ends the episode, list it in terminal=.",
        )
    _refuse_ruin(draft, kept, state[ruinous & going_on & ~acts[state]])
    if state_reward is not None:
        draft = replace(
            draft, terminal_value=np.where(np.bincount(state[kept], minlength=count), 0, state_reward)
        )
    order = row if layout == "SAS" else row.reshape(width, count).T.ravel()
    return draft if layout == "SAS" and kept.all() else select_rows(draft, order[kept[order]])


def _refuse_ruin(draft: Draft, kept: Flags, ruined: Indices) -> None:
    """A state whose every action is infinitely bad would pass for an ending, and so for a free way out."""
    if not len(ruined):
        return
    if (reached := np.isin(draft.next_state, ruined) & kept.repeat(np.diff(draft.row_start))).any():
        outcome, worst = int(reached.argmax()), "cost of inf" if draft.cost else "reward of -inf"
        raise draft.refuse(
            draft.row_of(outcome),
            f"{{}} leads to state {draft.next_state[outcome]}, where every action has a {worst}. Forbid the "
            "actions that lead there or, if the state ends the episode, list it in terminal=.",
        )


def is_sparse(matrix: Any) -> bool:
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


def _stacked(P: Any, layout: str | None) -> tuple[Any, int, int, str]:
    """P with its first two axes joined; the numbers of states and actions; the layout."""
    if layout not in (None, "SAS", "ASS"):
        raise InputError(
            f'layout must be "SAS" (state, action, next state) or "ASS", not {short_repr(layout)}.'
        )
    if listed := _is_sparse_list(P):
        flat = _stack(P, "P")
        shape = (len(P), flat.shape[0] // len(P), flat.shape[1])
    else:
        flat = P if is_sparse(P) else numbers(P, "P")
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


def _sparse_rows(P: Any) -> Rows:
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
    return starts.astype(np.int64), P.indices[:size], numbers(P.data[:size], "P")


def _with_rewards(draft: Draft, R: Any, layout: str) -> tuple[Draft, Floats | None]:
    """The draft with its rewards, and those of the states where they are given as R(s)."""
    count, width = len(draft.states), len(draft.actions)
    full = (count, width, count) if layout == "SAS" else (width, count, count)
    if _is_sparse_list(R):
        shape = (len(R), *np.shape(R[0]))
        R = _stack(R, "R")
    else:
        R = R if is_sparse(R) and R.ndim == 3 else numbers(R.toarray() if is_sparse(R) else R, "R")
        shape = R.shape
    if shape == (count,):
        return replace(draft, row_reward=R[draft.state]), R
    if shape == (count, width) or (shape == (width, count) and layout == "ASS"):
        return replace(
            draft, row_reward=(R if shape == (count, width) else R.T)[draft.state, draft.action]
        ), None
    if shape == full:
        return replace(draft, reward=_at_outcomes(R.reshape((-1, count)), draft)), None
    raise InputError(
        f"R must have the shape {(count,)} for R(s), {(count, width)} for R(s, a) "
        f"or {full} like P, not {shape}."
    )


def _at_outcomes(R: Any, draft: Draft) -> Floats:
    """The entries of a matrix where P has its own."""
    row = np.repeat(np.arange(len(draft.state)), np.diff(draft.row_start))
    column = np.clip(draft.next_state, 0, len(draft.states) - 1)  # one out of range is refused later
    return numbers((R.tocsr() if is_sparse(R) else R)[row, column], "R").ravel() if len(row) else np.empty(0)


def _allowed(allowed: Any, count: int, width: int) -> Flags:
    if allowed is None:
        return np.ones((count, width), bool)
    if (flags := numbers(allowed, "allowed")).shape != (count, width):
        raise InputError(
            f"allowed must have the shape {(count, width)}, states by actions, not {flags.shape}."
        )
    return flags != 0


def _one_each(values: Any, name: str, pairs: int) -> None:
    if not hasattr(values, "__len__") or len(values) != pairs or getattr(values, "ndim", 1) != 1:
        raise InputError(f"{name} must have one item for each of the {pairs:,} rows of P.")


def _codes(values: Any, name: str, pairs: int, count: int) -> Indices:
    _one_each(values, name, pairs)
    codes: Array = values if getattr(values, "dtype", None) in (np.int32, np.int64) else numbers(values, name)
    if pairs and not (
        codes.min() >= 0 and codes.max() < count and (codes.dtype != float or (codes % 1 == 0).all())
    ):
        row = int(np.argmin((codes >= 0) & (codes < count) & (codes % 1 == 0)))
        raise InputError(
            f"{name}[{row}] is {codes[row]:g}, but P has columns for the states 0 to {count - 1}."
        )
    return np.asarray(codes, np.int64)


def _actions(actions: Any, pairs: int) -> tuple[Indices, Labels]:
    """Small whole numbers stand for themselves. Anything else is a label."""
    _one_each(actions, "actions", pairs)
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
