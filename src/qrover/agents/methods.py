"""The methods of `train`: the settings and the learner of each, and which simulators it can take."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qrover.agents.deep.dqn import DQN, DQNSettings
from qrover.agents.deep.network_learner import NetworkSettings
from qrover.agents.deep.ppo import MOST_JOINT_ACTIONS, PPO, PPOSettings, Reinforce, ReinforceSettings
from qrover.agents.deep.sac import SAC, SACSettings
from qrover.agents.linear.cross_entropy import CrossEntropy, CrossEntropySettings
from qrover.agents.linear.learner import LinearQSettings
from qrover.agents.tabular.settings import TABLE_METHODS
from qrover.core.errors import InputError, did_you_mean
from qrover.core.objective import missing_discount
from qrover.core.serialization import jsonable
from qrover.core.settings import Settings
from qrover.envs.probing import choose_encoding
from qrover.envs.simulator import Simulator
from qrover.policies.linear import offered_features
from qrover.policies.network import Image
from qrover.policies.neural import NetworkPolicy, QNetworkPolicy
from qrover.policies.spaces import MOST_LISTED, Box, Opaque, Space
from qrover.training.learner import Learner
from qrover.training.settings import TrainSettings

MOST_FEATURES = 1_000_000
MOST_TABLE_ENTRIES = 20_000_000
MOST_STATES_PLANNED = 50_000
MOST_COMBINATIONS = 100_000  # of observations with several parts; beyond it, a network generalises better
# The keywords of `train` that only some methods take, though they are not settings.
OPTIONS = {
    "features": "feature function",
    "init": "init",
    "schedule": "learning rate as a function",
    "preferences": "preferences",
}
PREFERENCE_KEYWORDS = ("judge", "answers", "comparisons", "clip_steps")
PROBLEM_KEYWORDS = ("env_kwargs", "vary", "eval_env", "eval_env_kwargs")  # these concern the simulators


def with_schedule(keywords: dict[str, Any]) -> dict[str, Any]:
    """A `learning_rate` that is a function is code, and not a setting. It goes by the name "schedule"."""
    if "schedule" in keywords:
        raise InputError("Give a schedule as learning_rate=, a function of the steps so far.")
    return {
        "schedule" if name == "learning_rate" and callable(x) else name: x for name, x in keywords.items()
    }


def _needs_listed(actions: Space) -> str | None:
    if not actions.count:
        return "needs discrete actions"
    return None if actions.listed else f"takes at most {MOST_LISTED:,} actions"


def _needs_bounded(actions: Space) -> str | None:
    bounded = all(isinstance(leaf, Box) and np.isfinite(leaf.bounds).all() for leaf in actions.leaves)
    return None if bounded else "needs continuous actions with bounds"


@dataclass(frozen=True)
class Method:
    settings: type[Settings]
    # Takes the simulator, the settings, the seed, and the user's exact `steps` or None. A linear learner
    # also takes any `features`.
    learner: Callable[..., Learner]
    tabular: bool = False
    actions: Callable[[Space], str | None] = _needs_listed  # why it cannot take a space, if it cannot
    images: bool = True
    relabels: bool = False  # it keeps its steps, and so can learn from a reward that changes
    defaults: Callable[[Simulator], Mapping[str, object]] = lambda simulator: {}  # that suit a simulator

    @property
    def network(self) -> bool:
        return issubclass(self.settings, NetworkSettings)

    def settings_for(self, simulator: Simulator, keywords: Mapping[str, object], name: str) -> Settings:
        if simulator.mdp and "discount" in self.settings.names() and "discount" not in keywords:
            raise missing_discount("model")
        keywords = {**self.defaults(simulator), **keywords}
        settings = self.settings.of(keywords, name)
        if getattr(settings, "envs", simulator.workers) < simulator.workers:  # or some would be idle
            return self.settings.of({"envs": simulator.workers, **keywords}, name)
        return settings

    def objection(self, simulator: Simulator, options: Collection[str]) -> str | None:
        """Why it cannot learn the simulator with these `OPTIONS`, if it cannot."""
        observations, actions = simulator.observations, simulator.actions
        for option in sorted(options):
            takes = self.network or (option == "features" and not self.tabular)
            if not (self.relabels if option == "preferences" else takes):
                return f"takes no {OPTIONS[option]}"
        if objection := self.actions(actions):
            return objection
        if "features" in options:
            return None
        if not self.images and Image.of(observations):
            return "takes no images"
        if not self.network and any(isinstance(leaf, Opaque) for leaf in observations.leaves):
            return "takes no text or other parts that are not numbers"
        if not self.tabular:
            return f"takes at most {MOST_FEATURES:,} features" if observations.width > MOST_FEATURES else None
        if not observations.count:
            return "needs discrete observations"
        if simulator.mdp is None and observations.count * actions.count > MOST_TABLE_ENTRIES:
            return f"takes at most {MOST_TABLE_ENTRIES:,} pairs of state and action"
        return None


# These learners are imported only when they are chosen, as their modules load Numba or JAX.


def _table(simulator: Simulator, *arguments: Any) -> Learner:
    from qrover.agents.tabular.learner import TabularLearner
    from qrover.agents.tabular.relabelling import RelabellingTabularLearner

    return (RelabellingTabularLearner if simulator.wrapper else TabularLearner)(simulator, *arguments)


def _linear_q(*arguments: Any, **features: Any) -> Learner:
    from qrover.agents.linear.q_learning import LinearQ

    return LinearQ(*arguments, **features)


def _compiled_dqn(*arguments: Any) -> Learner:
    from qrover.agents.deep.jax_learner import JaxDQN

    return JaxDQN(*arguments)


def _compiled_ppo(*arguments: Any) -> Learner:
    from qrover.agents.deep.jax_ppo import JaxPPO

    return JaxPPO(*arguments)


_COMPILED = {"dqn": _compiled_dqn, "ppo": _compiled_ppo}

# In the order of preference.
METHODS = {
    **{
        name: Method(settings, _table, tabular=True, relabels=True)
        for name, settings in TABLE_METHODS.items()
    },
    "dqn": Method(DQNSettings, DQN, relabels=True, defaults=DQNSettings.defaults_for),
    "sac": Method(SACSettings, SAC, actions=_needs_bounded, images=False, relabels=True),
    "ppo": Method(PPOSettings, PPO, actions=lambda actions: None, defaults=PPOSettings.defaults_for),
    "reinforce": Method(ReinforceSettings, Reinforce, actions=lambda actions: None),
    "linear_q": Method(LinearQSettings, _linear_q),
    "cross_entropy": Method(CrossEntropySettings, CrossEntropy),
}


def is_compiled(name: str, simulator: Simulator, keywords: Mapping[str, object]) -> bool:
    """Whether the whole loop runs in JAX. These keywords need Python between the steps."""
    given = keywords.keys() & {*OPTIONS, "select", "eval_env", "eval_env_kwargs"}
    in_python = (
        keywords.get("memory") or keywords.get("stochastic") or any(keywords[x] is not None for x in given)
    )
    return name in _COMPILED and simulator.is_jax and not in_python


def make_learner(
    name: str,
    simulator: Simulator,
    keywords: Mapping[str, Any],
    own: Mapping[str, object],
    common: TrainSettings,
    like: object,
) -> tuple[Settings, Learner]:
    """`own` are the method's among the `keywords`. A network is shaped `like` the policy that it follows."""
    method, features = METHODS[name], keywords.get("features")
    if not issubclass(method.settings, NetworkSettings):
        settings = method.settings_for(simulator, own, name)
        given = {} if features is None else {"features": features}
        return settings, method.learner(simulator, settings, common.seed, common.steps, **given)
    earlier = like if isinstance(like, NetworkPolicy) else None
    simulator.encoding = choose_encoding(
        simulator, common.seed, features, earlier.observations if earlier else None
    )
    defaults = method.settings.defaults_like(earlier) if earlier else {}
    if "init" in keywords:
        same = all(jsonable(own.get(setting, x)) == jsonable(x) for setting, x in defaults.items())
        defaults |= (
            method.settings.FINE_TUNING if same and _method_of(earlier) == name else method.settings.IMITATION
        )
    settings = method.settings_for(simulator, defaults | dict(own), name)
    make = _COMPILED[name] if is_compiled(name, simulator, keywords) else method.learner
    return settings, make(simulator, settings, common.seed, common.steps)


def choose_method(name: str | None, simulator: Simulator, keywords: set[str], init: object = None) -> str:
    """The method asked for or, of those that fit the simulator, the first that has all the settings given."""
    if name not in (None, "auto", *METHODS):
        raise InputError(f"There is no method {name!r}. {did_you_mean(name, METHODS, 20)}")
    options, settings = keywords & OPTIONS.keys(), keywords - OPTIONS.keys()
    objections = {each: method.objection(simulator, options) for each, method in METHODS.items()}
    fitting = [each for each, objection in objections.items() if not objection]
    if name in fitting:
        return str(name)
    if name in METHODS or not fitting:
        name = name if name in METHODS else "ppo"
        others = f" These would work: {', '.join(fitting)}." if fitting else ""
        raise InputError(f"{name} {objections[name]}, so it cannot learn {simulator.name}.{others}")
    fitting.sort(key=lambda each: (each != _method_of(init), not _suits(each, simulator, options)))
    return next((each for each in fitting if settings <= set(METHODS[each].settings.names())), fitting[0])


def _method_of(policy: object) -> str | None:
    """The one that can go on from a policy's weights."""
    if isinstance(policy, QNetworkPolicy):
        return "dqn"
    if isinstance(policy, NetworkPolicy):
        return "sac" if getattr(policy, "squashed", False) else "ppo"
    return None


def _suits(name: str, simulator: Simulator, options: Collection[str]) -> bool:
    """Whether `train` would pick a method unasked."""
    observations, actions = simulator.observations, simulator.actions
    if offered_features(observations):
        return name == "cross_entropy"
    if "features" in options and not METHODS[name].network:
        return True
    if name == "dqn":  # one output for each combination of many parts learns each of them apart
        if "preferences" in options:
            return True
        return "features" not in options and (len(actions.sizes) == 1 or actions.count <= MOST_JOINT_ACTIONS)
    if METHODS[name].network:
        return not ("features" in options and actions.listed)
    if name == "explore_and_plan":
        return observations.count <= MOST_STATES_PLANNED
    return (
        not METHODS[name].tabular or len(observations.sizes) == 1 or observations.count <= MOST_COMBINATIONS
    )
