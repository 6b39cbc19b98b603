"""What a user may say about a log's table."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    """A column that is not named goes by the name of its role."""

    state: tuple[str, ...] | None = setting(None, "the state's columns")
    action: tuple[str, ...] | None = setting(None, "the action's columns")
    reward: str | None = setting(None, "a column to maximise")
    cost: str | None = setting(None, "a column to minimise")
    next_state: tuple[str, ...] | None = setting(
        None, "the next state's columns (default: the state of the episode's next row)"
    )
    episode: tuple[str, ...] | None = setting(None, "the columns that tell machines, patients or games apart")
    time: str | None = setting(None, "the column of numbers or dates that puts an episode's rows in order")
    terminated: str | None = setting(None, "a column that marks the rows after which nothing follows")
    truncated: str | None = setting(None, "a column that marks the rows after which the record was cut off")
    propensity: str | None = setting(
        None, "the column with the probability that the behaviour policy gave the logged action"
    )
    ignore: tuple[str, ...] | None = setting(
        None, "other columns that are consequences of the action, and not causes of it"
    )
    prior_action: bool | None = setting(
        None, "each row holds the action and reward that led to its state, not those that followed it"
    )
    complete: bool = setting(False, "each episode's last row ends it, unless it is marked as truncated")
    one_step: bool = setting(False, "each row is a whole episode, as in an A/B test")
    consecutive: bool = setting(False, "there is no episode column, but each row follows the one before")
    continuous: bool | None = setting(
        None, "the state's numbers are measurements, not labels (default: if few of them repeat)"
    )
    date_format: str | None = setting(None, "how the times are written, such as %d/%m/%Y")
    sheet: str | None = setting(None, "the sheet of a workbook")
    encoding: str | None = setting(None, "the text's encoding")
    decimal: str | None = setting(None, "the decimal mark")
