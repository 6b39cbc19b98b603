"""The loops that check and arrange a model's rows. Unsigned indices spare a check for negative ones."""

import numpy as np
from numba.extending import register_jitable

from qrover.core.arrays import Array, Flags, Floats, Indices
from qrover.core.jit import kernel

SPLITTER = 2.0**27 + 1


@kernel
def rows_are_normalised(
    row_start: Indices, next_state: Indices, probability: Floats, states: int, rounding: float
) -> bool:
    """Whether all next states exist, and the probabilities of each row are positive and sum to 1."""
    for row in range(len(row_start) - 1):
        total, valid = 0.0, True
        for k in range(np.uint64(row_start[row]), np.uint64(row_start[row + 1])):
            valid &= (probability[k] > 0) & (next_state[k] >= 0) & (next_state[k] < states)
            total += probability[k]
        if not (valid and abs(total - 1) <= rounding * (row_start[row + 1] - row_start[row])):
            return False
    return True


@kernel
def checksum(next_state: Indices, probability_bits: Indices) -> np.uint64:
    """A hash of each outcome with its place, summed. zlib's would take several times as long."""
    total, odd, half = np.uint64(0), np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
    for k in range(np.uint64(len(next_state))):
        mixed = (((np.uint64(k) << half) + np.uint64(next_state[k])) * odd) ^ probability_bits[k]
        mixed = (mixed ^ (mixed >> half)) * odd
        total += mixed ^ (mixed >> half)
    return total


@kernel
def index_rows(state: Indices, action: Indices, state_start: Indices) -> int:
    """Fill `state_start`. Gives the first row that does not come after the one before it, or -1."""
    filled = 0
    for row in range(len(state)):
        if state[row] < filled and (state[row] < state[row - 1] or action[row] <= action[row - 1]):
            return row
        while filled <= state[row]:
            state_start[filled] = row
            filled += 1
    for rest in range(filled, len(state_start)):
        state_start[rest] = len(state)
    return -1


@kernel
def exact_means(rows: Indices, row_start: Indices, chance: Floats, values: Floats, mean: Floats) -> None:
    """Work out the `mean` of some rows in three times the precision (Ogita, Rump and Oishi, 2005)."""
    for row in rows:
        total, small, smaller = 0.0, 0.0, 0.0
        for k in range(row_start[row], row_start[row + 1]):
            product, product_error = _two_product(chance[k], values[k])
            total, sum_error = _two_sum(total, product)
            small, first = _two_sum(small, sum_error)
            small, second = _two_sum(small, product_error)
            smaller += first + second
        exact = (total + small) + smaller
        mean[row] = exact if abs(exact) < np.inf else total  # splitting overflows near the largest float


@register_jitable
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its error (Knuth)."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


@register_jitable
def _two_product(a: float, b: float) -> tuple[float, float]:
    """The rounded product and its error, from halves of 26 bits (Dekker, 1971)."""
    a_high, b_high = (SPLITTER * a) - (SPLITTER * a - a), (SPLITTER * b) - (SPLITTER * b - b)
    a_low, b_low = a - a_high, b - b_high
    return a * b, a_low * b_low - (((a * b - a_high * b_high) - a_low * b_high) - a_high * b_low)


@kernel
def copy_rows(values: Array, begin: Indices, row_start: Indices, out: Array) -> None:
    for row in range(len(begin)):
        for k in range(row_start[row + 1] - row_start[row]):
            out[row_start[row] + k] = values[begin[row] + k]


@kernel
def counting_sort(row: Indices, row_start: Indices, places: Indices) -> None:
    """Fill `row_start`, which is all 0, and the place of each item once they are in order of `row`."""
    for each in row:
        row_start[each + 1] += 1
    # Each row's beginning is stored where its end will be, and moves up to that as the row is filled.
    total = 0
    for each in range(1, len(row_start)):
        row_start[each], total = total, total + row_start[each]
    for item in range(len(row)):
        places[item] = row_start[row[item] + 1]
        row_start[row[item] + 1] += 1


@kernel
def merge_outcomes(
    allowed: Flags,
    offset: Indices,
    index: Indices,
    chance: Floats,
    place: Indices,
    sizes: Indices,
    next_state: Indices,
    probability: Floats,
) -> int:
    """Write a row for each allowed pair, with one outcome for each next state. Gives the outcomes' count.

    `place` tells where each state was last written. It needs no clearing, since what it says is checked.
    """
    row, filled = 0, 0
    same_for_all_actions = index.shape[1] == 1 and chance.shape[1] == 1
    for state in range(allowed.shape[0]):
        begin, size, previous_offset = filled, 0, 0
        for action in range(allowed.shape[1]):
            if not allowed[state, action]:
                continue
            if size and same_for_all_actions:
                shift = offset[state, action] - previous_offset
                for k in range(np.uint64(filled - size), np.uint64(filled)):
                    next_state[k + np.uint64(size)] = next_state[k] + shift
                    probability[k + np.uint64(size)] = probability[k]
                filled += size
            else:
                targets = index[min(state, len(index) - 1), min(action, index.shape[1] - 1)]
                chances = chance[min(state, len(chance) - 1), min(action, chance.shape[1] - 1)]
                begin = filled
                for j in range(len(targets)):
                    if chances[j] > 0:
                        target = offset[state, action] + targets[j]
                        at = place[np.uint64(target)]
                        if begin <= at < filled and next_state[np.uint32(at)] == target:
                            probability[np.uint32(at)] += chances[j]
                        else:
                            place[target], next_state[filled], probability[filled] = (
                                filled,
                                target,
                                chances[j],
                            )
                            filled += 1
                size, total = filled - begin, 0.0
                for k in range(np.uint64(begin), np.uint64(filled)):
                    total += probability[k]
                for k in range(np.uint64(begin), np.uint64(filled)):
                    probability[k] /= total
            sizes[row], previous_offset = size, offset[state, action]
            row += 1
    return filled
