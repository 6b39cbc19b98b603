"""Train an agent of your own: Monte Carlo control for blackjack (Sutton and Barto, 2018, section 5.4).

The agent has three methods. qrover supplies the loop, the evaluation, the score and the report.
"""

import numpy as np

import qrover as qr


class MonteCarloControl:
    """Q(s, a) is the mean of the returns that followed, and the agent is ε-greedy in Q."""

    def __init__(self, epsilon: float = 0.2, seed: int = 0) -> None:
        self.epsilon, self.rng = epsilon, np.random.default_rng(seed)
        # A state is the player's sum, the dealer's card, and whether there is a usable ace.
        self.q, self.visits = np.zeros((2, 32, 11, 2, 2))
        self.episode: list[qr.Transition] = []

    def act(self, observation, mask):
        if self.rng.random() < self.epsilon:
            return int(self.rng.integers(2))
        return int(self.q[observation].argmax())

    def learn(self, transition: qr.Transition):
        self.episode.append(transition)
        if not (transition.terminated or transition.truncated):
            return None
        total = 0.0
        while self.episode:
            step = self.episode.pop()
            total += step.reward
            pair = (*step.observation, step.action)
            self.visits[pair] += 1
            error = total - self.q[pair]
            self.q[pair] += error / self.visits[pair]
        return {"loss": error**2}  # optional: it becomes a column of the history

    def policy(self):
        best = self.q.argmax(-1)  # a new array, so later learning does not change this policy
        return lambda observation: int(best[observation])

    # These two are optional. They let a saved run resume.
    def state(self):
        return {"q": self.q, "visits": self.visits}

    def restore(self, state):
        self.q, self.visits = state["q"], state["visits"]


if __name__ == "__main__":
    agent = MonteCarloControl()
    run = qr.train("Blackjack-v1", agent=agent, steps=30_000, out="runs/blackjack", overwrite=True)
    print(run)
    print("With 20 against a ten, it", ["sticks", "hits"][run.policy((20, 10, 0))])
