"""`estimate_values`: what each state is worth under a policy, from experience."""

from collections.abc import Mapping
from typing import Any

from qrover.agents.methods import MOST_TABLE_ENTRIES
from qrover.api.problem import resolve
from qrover.api.results.base import Result
from qrover.api.results.state_values import StateValues
from qrover.core.errors import InputError
from qrover.core.progress import Callback, progress_reporter
from qrover.logs.log import Log


def estimate_values(
    source: Any,
    policy: Any = None,
    *,
    discount: float | None = None,
    method: str = "model",
    env_kwargs: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: Any,
) -> StateValues:
    """The value of each state under the practice that a `Log` shows, or under `policy` in a simulator.

    `method` is "direct" (the mean return; `first_visit`), "td" (`learning_rate`, `learning_rate_power`,
    `trace_decay` for TD(λ), `trace`) or "model" (count, then solve). A simulator is anything that `train`
    takes, with discrete observations, and also takes `episodes`, `max_episode_steps` and `seed`.
    """
    if isinstance(source, Log):
        from qrover.offline import values

        if policy is not None:
            raise InputError(
                "A log shows the values of past practice. For another policy, use evaluate(policy, log)."
            )
        return values.estimate_values(source, discount, method=method, **settings)
    if policy is None:
        raise InputError("A simulator needs a policy to follow: estimate_values(simulator, policy, ...).")
    from qrover.agents.tabular.prediction import Watching, predict
    from qrover.envs.simulator import Simulator

    chosen = Watching.of({"discount": discount, "method": method, **settings}, "estimate_values")
    policy = policy.to_record().policy if isinstance(policy, Result) else policy
    with Simulator(*resolve(source, env_kwargs), chosen.max_episode_steps) as simulator:
        if not 0 < simulator.observations.count <= MOST_TABLE_ENTRIES:
            raise InputError(
                f"{simulator.name} has too many observations for a table of values. Use evaluate."
            )
        with progress_reporter(callback, progress) as notify:
            return predict(simulator, policy, chosen, notify)
