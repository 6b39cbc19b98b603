"""The replay of a game of Tetris."""

import dataclasses

from qrover.core.arrays import unnest
from qrover.policies.basis import Offered
from qrover.policies.linear import LinearPolicy
from qrover.problems.drawings import TetrisDrawing
from qrover.report.numbers import counted
from qrover.report.player import Player
from qrover.storage.record import Record

FRAMES_A_MOVE = 3  # falling, landed, and with its lines cleared


def replay(record: Record) -> Player | None:
    moves, about, policy = unnest("tetris", record.arrays), record.drawing, record.policy
    if not (moves and isinstance(about, TetrisDrawing)):
        return None
    data: dict[str, object] = (
        {name: array.tolist() for name, array in moves.items()} | dataclasses.asdict(about) | {"weights": []}
    )
    pieces = counted(len(moves["pieces"]), "piece")
    note = f"One fresh game, not picked for its score: {'all' if about.ended else 'its first'} {pieces}."
    if isinstance(policy, LinearPolicy) and isinstance(policy.basis, Offered) and policy.weights.any():
        scaled = policy.weights / abs(policy.weights).max()
        data["weights"] = list(zip(policy.basis.names, scaled.round(2).tolist(), strict=False))
        note += (
            " The bars are the policy's weights, relative to the largest: it seeks blue and avoids orange."
        )
    frames = FRAMES_A_MOVE * len(moves["pieces"])
    return Player(
        "The agent at work",
        note,
        script="tetris",
        data=data,
        frames=frames,
        frames_a_second=12,
        autoplay=True,
    )
