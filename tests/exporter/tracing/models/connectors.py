"""Custom connectors, as people write them."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
    SingleAgentObservationPreprocessor,
)


def vector(size):
    return Box(-np.inf, np.inf, (size,), np.float32)


class History(SingleAgentObservationPreprocessor):
    """Adds what changed since the step before, as the filter left that, and the latest actions and rewards."""

    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self.gain = gain

    def recompute_output_observation_space(self, observed, acted):
        return vector(observed.shape[0] + 9)

    def preprocess(self, observation, episode):
        change = observation[0] - episode.get_observations(-2)[0] if len(episode) > 0 else 0.0
        actions = episode.get_actions([-2, -1], fill=0, one_hot_discrete=True)
        earned = sum(episode.get_rewards(slice(-3, None)))
        return np.hstack([observation * self.gain, change, *actions, earned, min(episode.t, 5)]).astype(
            np.float32
        )


class Stacked(ConnectorV2):
    """Writes to the batch, so the episode keeps the plain observations."""

    def recompute_output_observation_space(self, observed, acted):
        return vector(2 * observed.shape[0])

    def __call__(self, *, batch, episodes, metrics=None, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            if metrics:
                metrics.log_value("stacked", 1)
            latest = episode.observations[-2:]
            self.add_batch_item(batch, "obs", np.concatenate([latest[0], latest[-1]]), episode)
        return batch


class Shifted(SingleAgentObservationPreprocessor):
    """Has an offset that only its saved state holds."""

    offset = np.zeros(4, np.float32)

    def get_state(self, *_, **__):
        return {"offset": self.offset}

    def set_state(self, state):
        self.offset = state["offset"]

    def preprocess(self, observation, episode):
        return observation - self.offset


class Turned(SingleAgentObservationPreprocessor):
    """RLlib records its angle in radians."""

    def __init__(self, angle=0.0):
        angle = float(np.deg2rad(angle))
        super().__init__()
        self.gain = np.float32(np.cos(angle))

    def preprocess(self, observation, episode):
        return observation * self.gain


class Projected(SingleAgentObservationPreprocessor):
    def __init__(self):
        super().__init__()
        self.mix = np.random.normal(size=(4, 4)).astype(np.float32)

    def preprocess(self, observation, episode):
        return observation @ self.mix


class Learning(SingleAgentObservationPreprocessor):
    """Follows the mean while it explores."""

    mean = np.zeros(4, np.float32)

    def __call__(self, *, episodes, explore=None, **options):
        for episode in episodes if explore else ():
            self.mean = 0.9 * self.mean + 0.1 * episode.get_observations(-1)
        return super().__call__(episodes=episodes, explore=explore, **options)

    def preprocess(self, observation, episode):
        return observation - self.mean


class Saving(Learning):
    def get_state(self, *_, **__):
        return {"mean": self.mean}

    def set_state(self, state):
        self.mean = state["mean"]


class Applies(SingleAgentObservationPreprocessor):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def preprocess(self, observation, episode):
        return self.function(observation)


class Idle(ConnectorV2):
    def __call__(self, *, batch, **_):
        return batch


class Spectrum(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, observed, acted):
        return vector(3)

    def preprocess(self, observation, episode):
        return np.abs(np.fft.rfft(observation)).astype(np.float32)


class Centred(ConnectorV2):
    """Mixes the episodes that run side by side."""

    def __call__(self, *, batch, episodes, **_):
        every = list(self.single_agent_episode_iterator(episodes))
        least = np.min([episode.get_observations(-1) for episode in every], axis=0)
        for episode in every:
            episode.set_observations(at_indices=-1, new_data=2 * episode.get_observations(-1) - least)
        return batch


class BySide(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return -observation if episode.agent_id == "left" else observation


class Rivals(MultiAgentObservationPreprocessor):
    """Shows each agent something else of the other."""

    def recompute_output_observation_space(self, observed, acted):
        return Dict(left=Dict(ahead=Discrete(2), own=observed["left"]), right=vector(8))

    def preprocess(self, observations, episode):
        if not observations:  # The episode is over.
            return {}
        left, right = observations["left"], observations["right"]
        return {
            "left": {"ahead": int(left[0] > right[0]), "own": left},
            "right": np.concatenate([right, left]),
        }


class DeadZone(ConnectorV2):
    def __call__(self, *, batch, **_):
        self.foreach_batch_item_change_in_place(batch, "actions", self.change)
        return batch

    def change(self, action, *_):
        return np.where(np.abs(action) < 0.05, 0, action[::-1] * 3)


class ByKey(ConnectorV2):
    """Mirrors what the agent 2 sees. It learns whose observation it is from the batch's key alone."""

    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            self.add_batch_item(batch, "obs", episode.get_observations(-1), episode)
        for (_, agent, _), items in batch.get("obs", {}).items():
            items[:] = [-item if agent == 2 else item for item in items]
        return batch


class ByModule(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return -observation if episode.module_id == "right" else observation


class TeamMean(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for game in episodes:
            team = list(self.single_agent_episode_iterator([game]))
            for episode in team:
                mean = sum(other.get_observations(-1) for other in team) / len(team)
                self.add_batch_item(batch, "obs", episode.get_observations(-1) + mean, episode)
        return batch
