"""The methods of `train`, and which simulators each can take."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from qrover.agents.deep.settings import CONTINUOUS, DQNSettings, PPOSettings, ReinforceSettings
from qrover.agents.linear.settings import CrossEntropySettings, LinearQSettings
from qrover.agents.tabular.settings import TABLE_METHODS, ExploreAndPlan
from qrover.core.concurrency import uninterrupted
from qrover.core.errors import InputError, did_you_mean
from qrover.core.settings import Settings
from qrover.policies.basis import offered_features
from qrover.policies.images import Image
from qrover.policies.spaces import Box

if TYPE_CHECKING:
    from qrover.envs.simulator import Simulator
    from qrover.training.learner import Learner

MOST_ACTIONS = 100_000
MOST_FEATURES = 1_000_000
MOST_TABLE_ENTRIES = 20_000_000
MOST_STATES_PLANNED = 50_000
MOST_COMBINATIONS = 100_000  # of observations with several parts; beyond it, a network generalises better


class Method(NamedTuple):
    settings: type[Settings]
    learner: str  # imported on use: it brings in JAX or Numba
    observations: Literal["few", "any"]
    continuous_actions: bool = False
    takes_features: bool = False  # a feature function, as `features=`
    on_device: str | None = None  # the learner for a simulator written in JAX

    def learner_class(self, simulator: "Simulator") -> "Callable[..., Learner]":
        with uninterrupted():  # JAX aborts the process if it is interrupted while it loads
            return pkgutil.resolve_name((simulator.compiled and self.on_device) or self.learner)

    def settings_for(self, simulator: "Simulator", keywords: dict[str, Any], name: str) -> Settings:
        if simulator.mdp and "discount" in self.settings.names() and "discount" not in keywords:
            raise InputError(
                "Give a discount, such as 0.95: it changes a model's answer, so it has no default."
            )
        pixels = "preset" in self.settings.names() and Image.of(simulator.observations)
        keywords = {"preset": "pixels"} | keywords if pixels else keywords
        if self.settings is PPOSettings and not simulator.actions.count:
            keywords = CONTINUOUS | keywords
        settings = self.settings.of(keywords, name)
        if getattr(settings, "envs", simulator.workers) < simulator.workers:  # or some would be idle
            return self.settings.of({"envs": simulator.workers} | keywords, name)
        return settings

    def suits(self, simulator: "Simulator") -> bool:
        """Whether `train` would pick it unasked."""
        observations = simulator.observations
        if offered_features(observations):
            return self.settings is CrossEntropySettings
        if self.settings is ExploreAndPlan:
            return observations.count <= MOST_STATES_PLANNED
        return (
            self.observations == "any"
            or len(observations.sizes) == 1
            or observations.count <= MOST_COMBINATIONS
        )

    def objection(self, simulator: "Simulator", features: bool) -> str | None:
        observations, actions = simulator.observations, simulator.actions
        if features and not self.takes_features:
            return "takes no feature function"
        if not actions.count and not self.continuous_actions:
            return "needs discrete actions"
        if not actions.count and not isinstance(actions, Box):
            return "needs actions that are all discrete, or one Box"
        if actions.count > MOST_ACTIONS:
            return f"takes at most {MOST_ACTIONS:,} actions"
        if self.observations == "any":
            return f"takes at most {MOST_FEATURES:,} features" if observations.width > MOST_FEATURES else None
        if not observations.count:
            return "needs discrete observations"
        if simulator.mdp is None and observations.count * actions.count > MOST_TABLE_ENTRIES:
            return f"takes at most {MOST_TABLE_ENTRIES:,} pairs of state and action"
        return None


METHODS = {
    **{
        name: Method(each, "qrover.agents.tabular.learner:TableLearner", "few")
        for name, each in TABLE_METHODS.items()
    },
    "dqn": Method(
        DQNSettings, "qrover.agents.deep.dqn:DQN", "any", on_device="qrover.agents.deep.flock:DeviceDQN"
    ),
    "ppo": Method(PPOSettings, "qrover.agents.deep.actor_critic:PPO", "any", continuous_actions=True),
    "reinforce": Method(
        ReinforceSettings, "qrover.agents.deep.actor_critic:Reinforce", "any", continuous_actions=True
    ),
    "linear_q": Method(
        LinearQSettings, "qrover.agents.linear.q_learning:LinearQ", "any", takes_features=True
    ),
    "cross_entropy": Method(
        CrossEntropySettings, "qrover.agents.linear.cross_entropy:CrossEntropy", "any", takes_features=True
    ),
}


def choose(name: str | None, simulator: "Simulator", keywords: set[str]) -> str:
    """The method asked for or, of those that fit the simulator, the first that has all the settings given."""
    if name not in (None, "auto", *METHODS):
        raise InputError(f"There is no method {name!r}. {did_you_mean(name, METHODS, 20)}")
    features, settings = "features" in keywords, keywords - {"features"}
    objections = {each: method.objection(simulator, features) for each, method in METHODS.items()}
    fitting = [each for each, objection in objections.items() if not objection]
    if name in fitting:
        return str(name)
    if name in METHODS or not fitting:
        name = name if name in METHODS else "linear_q" if features else "dqn"
        others = f" These would work: {', '.join(fitting)}." if fitting else ""
        raise InputError(f"{name} {objections[name]}, so it cannot learn {simulator.name}.{others}")
    fitting.sort(key=lambda each: not METHODS[each].suits(simulator))
    return next((each for each in fitting if settings <= set(METHODS[each].settings.names())), fitting[0])
