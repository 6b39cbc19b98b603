"""Frozen settings. One declaration gives the keyword, its check, the flag, the help and `run.json`."""

import dataclasses
import functools
import math
import numbers
import operator
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self

from qrover.core.errors import InputError, did_you_mean

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}


def setting(default: object, help: str, **bounds: float) -> Any:
    """Declare a field. `bounds` are any of `at_least`, `above`, `at_most` and `below`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds})


def with_default(settings: type, name: str, default: object) -> Any:
    """Declare a field as another class does, but for its default."""
    (field,) = (field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default, metadata=field.metadata)


def flag(name: str) -> str:
    """A keyword as the command spells it."""
    return "--" + name.replace("_", "-")


class SettingSpec(typing.NamedTuple):
    """A setting as its class declares it."""

    name: str
    default: Any
    help: str
    bounds: Mapping[str, float]
    type: type  # of the value, or of each item of a tuple
    choices: tuple[str, ...]
    many: bool  # the value is a tuple
    optional: bool  # the value may be None

    def check(self, value: object) -> Any:
        """The value as a plain Python one of the declared type."""
        if value is None and self.optional:
            return None
        if self.many:
            return tuple(map(self._check_one, value if isinstance(value, list | tuple) else [value]))
        return self._check_one(value)

    def _check_one(self, value: Any) -> object:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name} cannot be {value!r}. {did_you_mean(value, self.choices)}")
        if not _has_type(self.type, value):
            raise InputError(f"{self.name} must be {_TYPE_NAMES[self.type]}, not {value!r}.")
        if not all(_BOUNDS[bound](value, limit) for bound, limit in self.bounds.items()):
            limits = " and ".join(f"{bound.replace('_', ' ')} {x:,}" for bound, x in self.bounds.items())
            raise InputError(f"{self.name} must be {limits}, not {value!r}.")
        return self.type(value)


def _has_type(kind: type, value: object) -> bool:
    if kind not in (int, float):
        return isinstance(value, kind)
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        return False
    return kind is float or value == math.floor(value)


def _read_specs(settings: type) -> tuple[SettingSpec, ...]:
    """The fields of a settings class. Each is a bool, int, float, str, Literal or tuple, perhaps `| None`."""
    hints = typing.get_type_hints(settings)
    return tuple(_read_spec(field, hints[field.name]) for field in dataclasses.fields(settings))


setting_specs: Callable[[type], tuple[SettingSpec, ...]] = functools.cache(_read_specs)


def _read_spec(field: dataclasses.Field[Any], hint: Any) -> SettingSpec:
    optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
    hint = typing.get_args(hint)[0] if optional else hint
    many = typing.get_origin(hint) is tuple
    hint = typing.get_args(hint)[0] if many else hint
    choices = typing.get_args(hint) if typing.get_origin(hint) is Literal else ()
    return SettingSpec(
        name=field.name,
        default=field.default,
        **field.metadata,
        type=str if choices else hint,
        choices=choices,
        many=many,
        optional=optional,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Base of all settings: every field is checked when an instance is made."""

    def __post_init__(self) -> None:
        for field in setting_specs(type(self)):
            object.__setattr__(self, field.name, field.check(getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in setting_specs(cls)]

    @classmethod
    def of(cls, keywords: Mapping[str, Any], owner: str) -> Self:
        """Settings from a user's keywords. `owner` names the method in the error for an unknown one."""
        for name in keywords:
            if name not in cls.names():
                raise unknown_setting(name, cls.names(), owner)
        return cls(**keywords)

    def changed(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        return [
            field.name for field in setting_specs(type(self)) if getattr(self, field.name) != field.default
        ]

    def refuse_idle(self, idle: Mapping[str, str]) -> None:
        """Refuse a setting that was changed but would have no effect. `idle` gives the reason for each."""
        changed = self.changed()
        for name, reason in idle.items():
            if name in changed:
                raise InputError(f"{name} {reason}")

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeedSettings(Settings):
    seed: int = setting(0, "fixes the result on one machine", at_least=0)


def finite_number(value: typing.SupportsFloat, what: str) -> float:
    """A user's number, checked. `what` names it in the error."""
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, OverflowError):
        pass
    raise InputError(f"{what} must be a finite number, not {reprlib.repr(value)}.")


# Each of our settings, and what the textbooks, Stable-Baselines3, CleanRL, RLlib, QuantEcon and pymdptoolbox
# call it. Where the meaning differs, a clause after the setting says how.
_SYNONYMS = {
    "discount": "gamma γ beta β discount_factor discount_rate",
    "learning_rate": "lr alpha α eta step_size stepsize",
    "learning_rate_steps, which counts the steps until the rate has halved": "anneal_lr lr_schedule lr_decay",
    "method": "algo algorithm solver",
    "seed": "random_state random_seed rng",
    "env_kwargs": "env_config",
    "steps": "total_timesteps timesteps total_steps num_timesteps n_timesteps n_iter",
    "steps, which counts training in steps, not episodes": "n_episodes num_episodes total_episodes",
    "episodes": "n_eval_episodes eval_episodes",
    "episodes, which counts only those that measure a policy": "n_episodes num_episodes total_episodes",
    "max_episode_steps": "max_ep_len max_steps_per_episode max_episode_length max_t horizon",
    "target": "reward_threshold",
    "envs": "n_envs num_envs",
    "workers": "n_jobs n_workers num_workers num_env_runners num_rollout_workers",
    "tensorboard": "tensorboard_log",
    "watch": "render",
    # Exploration
    "epsilon": "eps ε exploration_rate exploration_initial_eps start_e eps_start epsilon_start",
    "epsilon_end": "exploration_final_eps end_e eps_end eps_min epsilon_min min_epsilon final_epsilon",
    "epsilon_steps, which counts the steps over which epsilon falls": "exploration_fraction eps_decay",
    "entropy": "ent_coef entropy_coef entropy_coeff",
    "action_noise, which is a share of half the action's range, not a logarithm": "log_std_init",
    # Networks and their updates
    "hidden": "net_arch hidden_sizes hidden_size hidden_layers fcnet_hiddens",
    "hidden, which gives only the layers' widths": "policy_kwargs",
    "warmup_steps": "learning_starts num_steps_sampled_before_learning_starts",
    "train_every, which counts the steps of all copies of the simulator together": (
        "train_freq train_frequency n_steps num_steps rollout_fragment_length"
    ),
    "n_step, which is the length of an n-step return": "n_steps",
    "updates": "gradient_steps",
    "epochs": "n_epochs num_epochs update_epochs num_sgd_iter",
    "batch_size": "minibatch_size sgd_minibatch_size",
    "batch_size, which is the size of a minibatch, not their number": "num_minibatches",
    "buffer_size": "replay_size replay_buffer_size memory_size capacity",
    "tau, which moves the target network by a share after every update": (
        "target_update_interval target_network_frequency target_network_update_freq"
    ),
    "initial_temperature, which is then adjusted to hold target_entropy": "ent_coef alpha_init initial_alpha",
    "policy_delay": "policy_frequency",
    "hindsight": "n_sampled_goal replay_buffer_class",
    "memory": "use_lstm recurrent lstm_hidden_size",
    "double": "double_q double_dqn",
    "clip": "clip_range clip_coef clip_param clip_ratio",
    "gae_lambda": "lambda lambda_ lam λ",
    "trace_decay": "lambda lambda_ lam λ",
    # Dynamic programming
    "tolerance": "tol atol",
    "tolerance, which bounds the error of the values, not their last change": "theta θ",
    "tolerance, which bounds the error of the values as well as the policy's loss": "epsilon eps ε",
    "max_sweeps, after which an unmet tolerance is an error": "max_iter max_iters max_iterations maxiter",
    "evaluation_sweeps": "k",
    "horizon": "t n",
}


def synonym_hint(name: str, known: Collection[str], spell: Callable[[str], str] = str) -> str:
    """A sentence that offers the `known` settings for another library's word, or "" if there is none."""
    offers = []
    for entry, words in _SYNONYMS.items():
        ours, comma, difference = entry.partition(",")
        if ours in known and name.lower() in words.split():
            offers.append(spell(ours) + comma + difference)
    return f"Use {', or '.join(offers)}." if offers else ""


def unknown_setting(name: str, known: Collection[str], owner: str, otherwise: str = "") -> InputError:
    """The error for a keyword that `owner` lacks.

    It offers our name for another library's word, or else a near spelling, or else `otherwise`, which by
    default lists the known settings.
    """
    hint = synonym_hint(name, known) or did_you_mean(name, known, 0 if otherwise else 40) or otherwise
    return InputError(f"{owner} has no setting {name!r}. {hint}")
