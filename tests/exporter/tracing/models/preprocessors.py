"""A custom preprocessor, which Ray has up to 2.0."""

import numpy as np
from ray.rllib.models import ModelCatalog
from ray.rllib.models.preprocessors import Preprocessor


class Polar(Preprocessor):
    def _init_shape(self, obs_space, options):
        return (4,)

    def transform(self, observation):
        self.check_shape(observation)
        x, y, *rest = observation["observations"] / self._obs_space["observations"].high
        return np.array([np.hypot(x, y), np.arctan2(y, x), max(rest), observation["action_mask"].sum()])


ModelCatalog.register_custom_preprocessor("polar", Polar)
