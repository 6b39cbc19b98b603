"""Animations of learning and of play, one for each kind of drawing that a problem supplies."""

import dataclasses
import itertools

import numpy as np

from qrover.core.arrays import Arrays, Indices, unnest
from qrover.core.errors import counted
from qrover.mdp.description import VideoDrawing
from qrover.policies.linear import LinearPolicy, OfferedBasis
from qrover.policies.table import TablePolicy, best_rows
from qrover.problems.classics import distance_gained
from qrover.problems.drawings import CrawlerDrawing, GridDrawing, TetrisDrawing
from qrover.report.blocks import Animation, packed
from qrover.report.figures import DIVERGING, Figure, rgb
from qrover.report.formatting import decimals_for, evenly_spaced, number
from qrover.storage.record import Record

MOST_NUMBERS = 500_000  # in all the frames of a grid
GAIT_MOVES, CRAWLER_FRAMES_PER_MOVE = 100, 3
NO_PROGRESS = 0.1  # of the final distance
LONGEST_VIDEO = 6.0  # seconds; a longer episode is played faster

TETRIS_FRAMES_PER_MOVE = 3  # falling, landed, and with its lines cleared


def animation_of(record: Record) -> Animation | None:
    match record.drawing, record.policy:
        case GridDrawing() as drawing, TablePolicy() as policy:
            return _grid(record, drawing, policy)
        case CrawlerDrawing() as drawing, TablePolicy() as policy:
            return _crawler(record, drawing, policy)
        case TetrisDrawing() as drawing, _:
            return _tetris(record, drawing)
        case VideoDrawing() as drawing, _:
            return _video(record, drawing)
    return None


def shown_and_plot_only(maps: list[Figure], animation: Animation | None) -> tuple[list[Figure], list[Figure]]:
    """A grid's animation ends on its maps, so the page leaves those to `.plot()`."""
    return ([], maps) if animation and animation.script == "grid" else (maps, [])


def _grid(record: Record, drawing: GridDrawing, policy: TablePolicy) -> Animation | None:
    """The Q-values of each cell, through the snapshots of a solver or a learner."""
    if "q" not in (frames := unnest("film", record.arrays)):
        return None
    kept = evenly_spaced(len(frames["q"]), max(2, MOST_NUMBERS // (len(policy.q) + 2 * len(policy.states))))
    q, rows = frames["q"][kept], _chosen_rows(frames, policy)[kept]
    values = frames["values"][kept] if "values" in frames else np.take_along_axis(q, rows, 1)
    extent = np.abs(values[-1][np.isfinite(values[-1])]).max(initial=0) or 1.0
    cells = drawing.cells
    data = {
        "size": [len(cells), len(cells[0])],
        "starts": [state for state, (row, column) in enumerate(policy.states) if cells[row][column] == "S"],
        "states": list(policy.states),
        "first": policy.state_start.tolist(),
        "action": policy.action.tolist(),
        "q": packed(q, "<f4"),
        "values": packed(values, "<f4"),
        "choices": packed(rows - policy.state_start[:-1], "i1"),
        "captions": np.array(_captions(record, frames))[kept].tolist(),
        "ramp": {"reach": float(extent), "stops": list(map(rgb, DIVERGING))},
        "decimals": decimals_for(np.array([extent]), 2 if extent < 1 else 3),
    }
    note = (
        "Each triangle is the Q-value of moving that way: blue is above 0, and orange below. The arrow is "
        "the best action so far. A framed cell is an exit, and S is the start."
    )
    if len(kept) < len(frames["q"]):
        note += f" {len(kept)} of the {len(frames['q'])} recorded frames are shown."
    frame_rate = max(3.0, len(kept) / 20)
    return Animation(
        "Watch it learn",
        note,
        wide=True,
        script="grid",
        data=data,
        frames=len(kept),
        frame_rate=frame_rate,
    )


def _crawler(record: Record, drawing: CrawlerDrawing, policy: TablePolicy) -> Animation:
    """A race between its gaits at three stages of learning."""
    frames = unnest("film", record.arrays)
    stages = [("The final policy", policy.chosen)]
    if "q" in frames:
        rows, captions = _chosen_rows(frames, policy), _captions(record, frames)
        early, midway = _early_and_midway([_gait(policy, chosen, drawing) for chosen in rows])
        stages = [
            (f"Early: {captions[early].lower()}", rows[early]),
            (f"Midway: {captions[midway].lower()}", rows[midway]),
            (f"At the end: {captions[-1].lower()}", policy.chosen),
        ]
    lanes = [{"name": name, "notches": _gait(policy, chosen, drawing)} for name, chosen in stages]
    return Animation(
        "Watch it learn to crawl",
        f"Each follows the best actions known at the time, for {GAIT_MOVES} moves from the same pose.",
        wide=True,
        script="crawler",
        data={**dataclasses.asdict(drawing), "lanes": lanes, "between": CRAWLER_FRAMES_PER_MOVE},
        frames=GAIT_MOVES * CRAWLER_FRAMES_PER_MOVE + 1,
        frame_rate=30,
        autoplay=True,
    )


def _video(record: Record, drawing: VideoDrawing) -> Animation | None:
    """The frames that the simulator rendered, each stored as the patch that changed."""
    if not (pictures := unnest("pictures", record.arrays)):
        return None
    steps, x, y, size = pictures["patches"].T.tolist()
    speed = max(1.0, steps[-1] / drawing.fps / LONGEST_VIDEO)
    data = {"bytes": packed(pictures["bytes"], "u1"), "steps": steps, "x": x, "y": y, "sizes": size}
    data["returns"] = [number(total) for total in pictures["returns"].tolist()]
    length = counted(steps[-1], "step") if drawing.whole else f"its first {counted(steps[-1], 'step')}"
    note = f"One fresh episode, not picked for its score: {length}, return {data['returns'][-1]}."
    note += f" It plays at {speed:.2g} times its own speed." if speed > 1.05 else ""
    if any(record.settings.get(name) for name in ("vary", "sensor_noise", "action_delay")):
        note += " It leaves out the run's variations, noise and delay."
    times = [round(step / drawing.fps / speed, 3) for step in steps]
    return Animation(
        "The agent at work", note, script="film", data=data, frames=len(steps), times=times, autoplay=True
    )


def _chosen_rows(frames: Arrays, policy: TablePolicy) -> Indices:
    if "rows" in frames:
        return frames["rows"]
    return np.array([best_rows(policy.state_start, q) for q in frames["q"]])


def _captions(record: Record, frames: Arrays) -> list[str]:
    if "episodes" not in frames:
        unit = "Round" if record.settings.get("method") == "policy_iteration" else "Sweep"
        return [f"{unit} {sweep:,}" for sweep in frames["sweep"].tolist()]
    moments = zip(frames["episodes"].astype(int).tolist(), frames["steps"].astype(int).tolist(), strict=True)
    return [f"After {counted(n, 'episode')}, " * bool(n) + counted(steps, "step") for n, steps in moments]


def _gait(policy: TablePolicy, chosen: Indices, drawing: CrawlerDrawing) -> list[tuple[int, int]]:
    """The notches of the arm and the hand after each move."""
    notches = [(drawing.start[0], drawing.start[1])]
    for _ in range(GAIT_MOVES):
        arm, hand = drawing.moves[policy.actions[policy.action[chosen[policy.states.index(notches[-1])]]]]
        notches.append((notches[-1][0] + arm, notches[-1][1] + hand))
    return notches


def _early_and_midway(gaits: list[list[tuple[int, int]]]) -> tuple[int, int]:
    """A frame in which it gets nowhere, and a later one in which it gets about half as far as at the end."""
    distances = np.array([sum(itertools.starmap(distance_gained, itertools.pairwise(x))) for x in gaits])
    shares = distances / (distances[-1] if distances[-1] > 0 else 1.0)
    midway = int(np.argmin(abs(shares - 0.5) + (shares < NO_PROGRESS) + (shares > 1 - NO_PROGRESS) / 2))
    unskilled = np.flatnonzero(shares[:midway] < NO_PROGRESS)
    return int(unskilled[len(unskilled) // 2]) if len(unskilled) else 0, midway


def _tetris(record: Record, drawing: TetrisDrawing) -> Animation | None:
    moves, policy = unnest("tetris", record.arrays), record.policy
    if not moves:
        return None
    data = {name: array.tolist() for name, array in moves.items()} | dataclasses.asdict(drawing)
    data["weights"] = []
    pieces = counted(len(moves["pieces"]), "piece")
    note = f"One fresh game, not picked for its score: {'all' if drawing.ended else 'its first'} {pieces}."
    if isinstance(policy, LinearPolicy) and isinstance(policy.basis, OfferedBasis) and policy.weights.any():
        scaled = policy.weights / abs(policy.weights).max()
        data["weights"] = list(zip(policy.basis.names, scaled.round(2).tolist(), strict=False))
        note += (
            " The bars are the policy's weights, relative to the largest: it seeks blue and avoids orange."
        )
    frames = TETRIS_FRAMES_PER_MOVE * len(moves["pieces"])
    return Animation(
        "The agent at work",
        note,
        script="tetris",
        data=data,
        frames=frames,
        frame_rate=12,
        autoplay=True,
    )
