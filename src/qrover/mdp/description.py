"""What a model says of itself besides its dynamics: where it came from, and how it is drawn."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from qrover.core.serialization import JsonObject


@dataclass(frozen=True)
class ModelSource:
    """How a model is opened again from the command line."""

    kind: Literal["builtin", "table", "env", "function"]
    name: str  # of the built-in problem, the file, the environment or the `module:function`
    parameters: JsonObject = field(default_factory=dict)
    given: JsonObject = field(default_factory=dict)  # the parameters that are not at their defaults


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """How reports show a problem's states. A problem with a picture of its own supplies a subclass."""

    kind: ClassVar[str] = "plain"
    animated: ClassVar[bool] = False  # whether solvers and learners should keep snapshots for a replay

    state_columns: tuple[str, ...] = ()  # the names of a state's parts
    action_name: str = ""  # where the actions are amounts, the verb for them, such as "order"
    grid: tuple[int, ...] = ()  # the rows and columns of a map whose cells the numbered states are
    directions: tuple[str, ...] = ()  # on that map, where each action leads: north, east, south or west
    signs: tuple[str, ...] = ()  # and the letter of each cell that ends an episode
    numbered: bool = False  # the states are a simulator's numbers, which measure nothing


@dataclass(frozen=True, kw_only=True)
class VideoDrawing(Drawing):
    """One episode as a simulator rendered it. Its frames are among the record's arrays."""

    kind = "video"

    fps: float = 30.0
    whole: bool = False  # whether it shows the episode to its end
    failure: str | None = None  # why there are no frames
