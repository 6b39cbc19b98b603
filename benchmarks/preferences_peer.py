"""The imitation library's preference comparisons on Pendulum-v1, for an interpreter without qrover.

It takes the number of comparisons and a seed, and prints the true score. The agent is PPO with RL Zoo's
settings for this simulator, and the judge is wrong one time in ten, as ours is.
"""

import sys

import numpy as np
from imitation.algorithms import preference_comparisons as preferences
from imitation.rewards.reward_nets import BasicRewardNet
from imitation.util.networks import RunningNorm
from imitation.util.util import make_vec_env
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

comparisons, seed = map(int, sys.argv[1:])
rng = np.random.default_rng(seed)


class Judge(preferences.PreferenceGatherer):
    def __call__(self, pairs):
        first_is_better = [first.rews.sum() > second.rews.sum() for first, second in pairs]
        return (first_is_better ^ (rng.random(len(pairs)) < 0.1)).astype(np.float32)


envs = make_vec_env("Pendulum-v1", rng=rng, n_envs=4)
reward = BasicRewardNet(envs.observation_space, envs.action_space, normalize_input_layer=RunningNorm)
settings = {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
agent = PPO("MlpPolicy", envs, seed=seed, **settings)
model = preferences.PreferenceModel(reward, noise_prob=0.1)
preferences.PreferenceComparisons(
    preferences.AgentTrainer(agent, reward, envs, rng=rng, exploration_frac=0.05),
    reward,
    num_iterations=20,
    fragmenter=preferences.RandomFragmenter(rng=rng, warning_threshold=0),
    preference_gatherer=Judge(),
    reward_trainer=preferences.BasicRewardTrainer(
        model, preferences.CrossEntropyRewardLoss(), rng=rng, epochs=3
    ),
    fragment_length=100,
    initial_epoch_multiplier=4,
).train(total_timesteps=160_000, total_comparisons=comparisons)
print(evaluate_policy(agent, make_vec_env("Pendulum-v1", rng=rng), 100)[0])
