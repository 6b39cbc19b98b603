"""Simulators for `benchmarks.control` that no package registers."""

import gymnasium as gym


def cart_pole_without_velocities():
    env = gym.make("CartPole-v1").unwrapped
    space = gym.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


gym.register("CartPoleNoVelocity-v0", cart_pole_without_velocities, max_episode_steps=500)
