"""The methods of `train`: the settings and the learner of each, and which simulators it can take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qrover.agents.deep.dqn import DQN, DQNSettings
from qrover.agents.deep.ppo import PPO, PPOSettings, Reinforce, ReinforceSettings
from qrover.agents.linear.cross_entropy import CrossEntropy, CrossEntropySettings
from qrover.agents.linear.learner import LinearQSettings
from qrover.agents.tabular.settings import TABLE_METHODS
from qrover.core.errors import InputError, did_you_mean
from qrover.core.objective import missing_discount
from qrover.core.settings import Settings
from qrover.envs.simulator import Simulator
from qrover.policies.linear import offered_features
from qrover.policies.spaces import Box
from qrover.training.learner import Learner

MOST_ACTIONS = 100_000
MOST_FEATURES = 1_000_000
MOST_TABLE_ENTRIES = 20_000_000
MOST_STATES_PLANNED = 50_000
MOST_COMBINATIONS = 100_000  # of observations with several parts; beyond it, a network generalises better


@dataclass(frozen=True)
class Method:
    settings: type[Settings]
    # Takes the simulator, the settings, the seed, and the user's exact `steps` or None.
    learner: Callable[..., Learner]
    tabular: bool = False
    continuous_actions: bool = False
    takes_features: bool = False  # the learner also takes a feature function, as `features=`
    defaults: Callable[[Simulator], Mapping[str, object]] = lambda simulator: {}  # that suit a simulator

    def settings_for(self, simulator: Simulator, keywords: Mapping[str, object], name: str) -> Settings:
        if simulator.mdp and "discount" in self.settings.names() and "discount" not in keywords:
            raise missing_discount("model")
        keywords = {**self.defaults(simulator), **keywords}
        settings = self.settings.of(keywords, name)
        if getattr(settings, "envs", simulator.workers) < simulator.workers:  # or some would be idle
            return self.settings.of({"envs": simulator.workers, **keywords}, name)
        return settings

    def objection(self, simulator: Simulator, features: bool) -> str | None:
        """Why it cannot learn the simulator, if it cannot."""
        observations, actions = simulator.observations, simulator.actions
        if features and not self.takes_features:
            return "takes no feature function"
        if not actions.count and not self.continuous_actions:
            return "needs discrete actions"
        if not actions.count and not isinstance(actions, Box):
            return "needs actions that are all discrete, or one Box"
        if actions.count > MOST_ACTIONS:
            return f"takes at most {MOST_ACTIONS:,} actions"
        if not self.tabular:
            return f"takes at most {MOST_FEATURES:,} features" if observations.width > MOST_FEATURES else None
        if not observations.count:
            return "needs discrete observations"
        if simulator.mdp is None and observations.count * actions.count > MOST_TABLE_ENTRIES:
            return f"takes at most {MOST_TABLE_ENTRIES:,} pairs of state and action"
        return None


# These learners are imported only when they are chosen, as their modules load Numba or JAX.


def _table(*arguments: Any) -> Learner:
    from qrover.agents.tabular.learner import TabularLearner

    return TabularLearner(*arguments)


def _linear_q(*arguments: Any, **features: Any) -> Learner:
    from qrover.agents.linear.q_learning import LinearQ

    return LinearQ(*arguments, **features)


def _dqn(simulator: Simulator, settings: DQNSettings, seed: int, steps: int | None) -> Learner:
    if not simulator.is_jax:
        return DQN(simulator, settings, seed)
    from qrover.agents.deep.jax_learner import JaxDQN

    return JaxDQN(simulator, settings, seed)


# In the order of preference.
METHODS = {
    **{name: Method(settings, _table, tabular=True) for name, settings in TABLE_METHODS.items()},
    "dqn": Method(DQNSettings, _dqn, defaults=DQNSettings.defaults_for),
    "ppo": Method(PPOSettings, PPO, continuous_actions=True, defaults=PPOSettings.defaults_for),
    "reinforce": Method(ReinforceSettings, Reinforce, continuous_actions=True),
    "linear_q": Method(LinearQSettings, _linear_q, takes_features=True),
    "cross_entropy": Method(CrossEntropySettings, CrossEntropy, takes_features=True),
}


def choose_method(name: str | None, simulator: Simulator, keywords: set[str]) -> str:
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
    fitting.sort(key=lambda each: not _suits(each, simulator))
    return next((each for each in fitting if settings <= set(METHODS[each].settings.names())), fitting[0])


def _suits(name: str, simulator: Simulator) -> bool:
    """Whether `train` would pick a method unasked."""
    observations = simulator.observations
    if offered_features(observations):
        return name == "cross_entropy"
    if name == "explore_and_plan":
        return observations.count <= MOST_STATES_PLANNED
    return (
        not METHODS[name].tabular or len(observations.sizes) == 1 or observations.count <= MOST_COMBINATIONS
    )
