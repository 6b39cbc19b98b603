"""The peers' settings. Those named zoo are RL Baselines3 Zoo's."""

import importlib

PIXELS = "benchmarks.minatar_breakout:Breakout-v0"
NO_VELOCITY = "benchmarks.simulators:CartPoleNoVelocity-v0"
REPEAT_PREVIOUS = "popgym:popgym-RepeatPreviousEasy-v0"
ROBOTS = {"HalfCheetah-v5": 4_800, "Hopper-v5": 3_000, "Ant-v5": 3_000, "BipedalWalker-v3": 300}
THRESHOLDS = {
    **ROBOTS,
    NO_VELOCITY: 475,
    REPEAT_PREVIOUS: 0.9,
    "LunarLander-v3": 200,
    "LunarLanderContinuous-v3": 200,
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "Pendulum-v1": -200,
}

_DQN = (
    "steps envs net_arch learning_rate batch_size buffer_size learning_starts gamma "
    "target_update_interval train_freq gradient_steps exploration_fraction exploration_final_eps"
)
_PPO = "steps envs learning_rate n_steps batch_size n_epochs gamma gae_lambda ent_coef"


def _recipe(names, *values, **more):
    return dict(zip(names.split(), values, strict=True), **more)


_LANDER_PPO = _recipe(_PPO, 10**6, 16, 3e-4, 1024, 64, 4, 0.999, 0.98, 0.01)
_CART_POLE_PPO = _recipe(
    _PPO,
    100_000,
    8,
    lambda left: 1e-3 * left,
    32,
    256,
    20,
    0.98,
    0.8,
    0.0,
    clip_range=lambda left: 0.2 * left,
)
_LSTM = {"net_arch": [64], "lstm_hidden_size": 64, "ortho_init": False}
_ROBOT = {
    "steps": 10**6,
    "envs": 8,
    "learning_rate": 1e-3,
    "batch_size": 128,
    "learning_starts": 2_000,
    "train_freq": 16,
    "gradient_steps": 64,
    "n_steps": 3,
    "policy_delay": 2,
    "ent_coef": "auto_0.1",
    "net_arch": {"pi": [64, 64], "qf": [128, 128]},
}
RECIPES = {
    **{
        (f"{x}-tuned", name): _ROBOT | {"tau": 0.01, "layer_norm": True}
        for x in ("sac", "tqc")
        for name in ROBOTS
    },
    **{("crossq-tuned", name): _ROBOT for name in ROBOTS},  # it has batch norm, and no target network
    ("recurrent-zoo", NO_VELOCITY): _CART_POLE_PPO | {"steps": 200_000} | _LSTM,
    # RL Zoo has no entry for this task. A reward follows its action at once, so a short horizon suits it.
    ("recurrent-zoo", REPEAT_PREVIOUS): _recipe(_PPO, 10**6, 8, 3e-3, 32, 256, 10, 0.9, 0.5, 0.0, **_LSTM),
    ("dqn-tuned", "LunarLander-v3"): _recipe(
        _DQN, 300_000, 8, [64, 64], 1e-3, 128, 200_000, 1000, 0.99, 256, 16, 32, 0.05, 0.02, n_steps=3
    ),
    ("dqn-textbook", "LunarLander-v3"): _recipe(
        _DQN, 10**6, 1, [64, 64], 1e-3, 64, 100_000, 64, 0.985, 4, 4, 1, 0.1, 0.01, tau=0.01
    ),
    ("dqn-pixels", PIXELS): _recipe(
        _DQN, 10**6, 16, [128], 1e-3, 32, 200_000, 1000, 0.99, 256, 8, 32, 0.03, 0.06
    ),
    ("dqn-zoo", "CartPole-v1"): _recipe(
        _DQN, 50_000, 1, [256, 256], 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04
    ),
    ("dqn-zoo", "Acrobot-v1"): _recipe(
        _DQN, 100_000, 1, [256, 256], 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1
    ),
    ("dqn-zoo", "MountainCar-v0"): _recipe(
        _DQN, 120_000, 1, [256, 256], 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07
    ),
    ("ppo-zoo", "LunarLander-v3"): _LANDER_PPO,
    ("ppo-zoo", "LunarLanderContinuous-v3"): _LANDER_PPO,
    ("ppo-zoo", "CartPole-v1"): _CART_POLE_PPO,
    ("ppo-zoo", "Pendulum-v1"): _recipe(
        _PPO, 100_000, 4, 1e-3, 1024, 64, 10, 0.9, 0.95, 0.0, use_sde=True, sde_sample_freq=4
    ),
}


def peer(library, recipe, name, seed, burst=None):
    """An untrained model of `sb3`, `sb3_contrib` or `sbx`, and the steps that its schedules run over."""
    import gymnasium as gym
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    settings = dict(RECIPES[recipe, name])
    steps, envs = settings.pop("steps"), settings.pop("envs")
    of_policy = settings.keys() & {"net_arch", "layer_norm", "lstm_hidden_size", "ortho_init"}
    settings["policy_kwargs"] = {key: settings.pop(key) for key in of_policy}
    if burst:
        settings |= {"train_freq": 4 * burst // envs, "gradient_steps": burst}
    if name == PIXELS:
        from benchmarks.minatar_breakout import sb3_network

        settings["policy_kwargs"]["features_extractor_class"] = sb3_network()
    if library == "sbx":
        settings.pop("use_sde", None)  # SBX has no state-dependent exploration
    elif name != PIXELS:
        importlib.import_module("torch").set_num_threads(1)  # faster than two for networks this small
    module = importlib.import_module({"sb3": "stable_baselines3"}.get(library, library))
    vector = make_vec_env(lambda: gym.make(name), envs, seed)  # an id would bring a slow render mode
    if name in (*ROBOTS, NO_VELOCITY):
        vector = VecNormalize(vector, norm_reward=name == NO_VELOCITY)
    method = recipe.partition("-")[0]
    algorithm = getattr(module, {"crossq": "CrossQ", "recurrent": "RecurrentPPO"}.get(method, method.upper()))
    policy = "MlpLstmPolicy" if method == "recurrent" else "MlpPolicy"
    return algorithm(policy, vector, seed=seed, **settings), steps
