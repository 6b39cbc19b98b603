"""Replays of learning and of play. Each is a function that gives a record's player, or None."""

import dataclasses

import numpy as np

from qrover.core.arrays import Arrays, Indices, unnest
from qrover.mdp.description import VideoDrawing
from qrover.policies.table import TablePolicy, best_rows
from qrover.problems.drawings import CrawlerDrawing, GridDrawing
from qrover.report import tetris
from qrover.report.blocks import Figure
from qrover.report.colours import TWO_SIDED, rgb
from qrover.report.numbers import counted, decimals_for, number, spread
from qrover.report.player import Player, packed
from qrover.storage.record import Record

MOST_NUMBERS = 500_000  # in all the frames of a grid
GAIT_MOVES, FRAMES_A_MOVE = 100, 3
LONGEST_FILM = 6.0  # seconds; a longer episode is played faster


def replays(record: Record) -> list[Player]:
    return [player for replay in (grid, crawler, film, tetris.replay) if (player := replay(record))]


def shown_and_spare(maps: list[Figure], players: list[Player]) -> tuple[list[Figure], list[Figure]]:
    """A grid's replay ends on its maps, so the page leaves those to `.plot()`."""
    return ([], maps) if any(player.script == "grid" for player in players) else (maps, [])


def grid(record: Record) -> Player | None:
    frames, policy = unnest("film", record.arrays), record.policy
    if (
        not isinstance(record.drawing, GridDrawing)
        or "q" not in frames
        or not isinstance(policy, TablePolicy)
    ):
        return None
    kept = spread(len(frames["q"]), max(2, MOST_NUMBERS // (len(policy.q) + 2 * len(policy.states))))
    q, rows = frames["q"][kept], _chosen_rows(frames, policy)[kept]
    values = frames["values"][kept] if "values" in frames else np.take_along_axis(q, rows, 1)
    reach = np.abs(values[-1][np.isfinite(values[-1])]).max(initial=0) or 1.0
    cells = record.drawing.cells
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
        "ramp": {"reach": float(reach), "stops": rgb(TWO_SIDED).tolist()},
        "decimals": decimals_for(np.array([reach]), 2 if reach < 1 else 3),
    }
    note = (
        "Each triangle is the Q-value of moving that way: blue is above 0, and orange below. The arrow is "
        "the best action so far. A framed cell is an exit, and S is the start."
    )
    if len(kept) < len(frames["q"]):
        note += f" {len(kept)} of the {len(frames['q'])} recorded frames are shown."
    pace = max(3.0, len(kept) / 20)
    return Player(
        "Watch it learn", note, True, script="grid", data=data, frames=len(kept), frames_a_second=pace
    )


def crawler(record: Record) -> Player | None:
    shape, policy = record.drawing, record.policy
    if not isinstance(shape, CrawlerDrawing) or not isinstance(policy, TablePolicy):
        return None
    frames = unnest("film", record.arrays)
    stages = [("The final policy", policy.chosen)]
    if "q" in frames:
        rows, captions = _chosen_rows(frames, policy), _captions(record, frames)
        early, midway = _early_and_midway([_gait(policy, chosen, shape) for chosen in rows])
        stages = [
            (f"Early: {captions[early].lower()}", rows[early]),
            (f"Midway: {captions[midway].lower()}", rows[midway]),
            (f"At the end: {captions[-1].lower()}", policy.chosen),
        ]
    lanes = [{"name": name, "notches": _gait(policy, chosen, shape)} for name, chosen in stages]
    return Player(
        "Watch it learn to crawl",
        f"Each follows the best actions known at the time, for {GAIT_MOVES} moves from the same pose.",
        True,
        script="crawler",
        data={**dataclasses.asdict(shape), "lanes": lanes, "between": FRAMES_A_MOVE},
        frames=GAIT_MOVES * FRAMES_A_MOVE + 1,
        frames_a_second=30,
        autoplay=True,
    )


def film(record: Record) -> Player | None:
    """Pictures that the simulator drew: see `training.film`."""
    pictures, about = unnest("pictures", record.arrays), record.drawing
    if not (pictures and isinstance(about, VideoDrawing)):
        return None
    steps, x, y, size = pictures["patches"].T.tolist()
    speed = max(1.0, steps[-1] / about.fps / LONGEST_FILM)
    data = {"bytes": packed(pictures["bytes"], "u1"), "steps": steps, "x": x, "y": y, "sizes": size}
    data["returns"] = [number(total) for total in pictures["returns"].tolist()]
    length = counted(steps[-1], "step") if about.whole else f"its first {counted(steps[-1], 'step')}"
    note = f"One fresh episode, not picked for its score: {length}, return {data['returns'][-1]}."
    note += f" It plays at {speed:.2g} times its own speed." if speed > 1.05 else ""
    if any(record.settings.get(name) for name in ("vary", "sensor_noise", "action_delay")):
        note += " It leaves out the run's variations, noise and delay."
    times = [round(step / about.fps / speed, 3) for step in steps]
    return Player(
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


def _gait(policy: TablePolicy, chosen: Indices, shape: CrawlerDrawing) -> list[tuple[int, int]]:
    notches = [(shape.start[0], shape.start[1])]
    for _ in range(GAIT_MOVES):
        arm, hand = shape.moves[policy.actions[policy.action[chosen[policy.states.index(notches[-1])]]]]
        notches.append((notches[-1][0] + arm, notches[-1][1] + hand))
    return notches


def _early_and_midway(gaits: list[list[tuple[int, int]]]) -> tuple[int, int]:
    """Frames from the time when the gait was still changing."""
    changing = [frame for frame, gait in enumerate(gaits) if gait != gaits[-1]] or [0]
    return changing[len(changing) // 5], changing[len(changing) * 4 // 5]
