"""The settings of learning from preferences."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(Settings):
    comparisons: int = setting(
        300, "how many pairs of clips the judge is asked about", at_least=0, at_most=20_000
    )
    clip_steps: int | None = setting(
        None, "the length of every clip (default: some short and some long)", at_least=1, at_most=10_000
    )
