"""Taking the mode where RLlib is random even with exploration off, as the artifact says that it does.

These replacements must come before the network is built: a TensorFlow graph keeps what it was built with.
"""

from __future__ import annotations

import sys
from typing import Any

from .release import RELEASE, lookup, replace

_NOISY_LAYERS = (
    "models.torch.modules.noisy_layer:NoisyLayer",
    "models.tf.layers.noisy_layer:NoisyLayer",
    "agents.dqn.distributional_q_model:DistributionalQModel",
    "agents.dqn.distributional_q_tf_model:DistributionalQTFModel",
)
_TF, _TORCH = "models.tf.tf_action_dist:", "models.torch.torch_action_dist:Torch"


def take_the_mode(algorithm: str) -> None:
    for place in _NOISY_LAYERS:
        replace(lookup(place), "_f_epsilon", lambda _, noise: noise * 0)
    if algorithm == "DreamerV3":
        latent = sys.modules["torch"].distributions.OneHotCategorical
        replace(latent, "sample", lambda self, *_: self.mode)
    if not hasattr(lookup(_TF + "Categorical"), "deterministic_sample") and RELEASE < (1, 0):
        _mode_without_a_switch()
    elif algorithm in ("ES", "ARS"):
        for name in ("Categorical", "MultiCategorical", "DiagGaussian"):
            for kind in filter(None, (lookup(_TF + name), lookup(_TORCH + name))):
                replace(kind, "sample", kind.deterministic_sample)


def _mode_without_a_switch() -> None:
    def likeliest(self: Any) -> Any:
        return sys.modules["tensorflow"].argmax(self.inputs, axis=1)

    replace(lookup(_TF + "Categorical"), "_build_sample_op", likeliest)
    replace(lookup(_TF + "DiagGaussian"), "_build_sample_op", lambda self: self.mean)
    replace(lookup(_TORCH + "Categorical"), "sample", lambda self: self.dist.probs.argmax(dim=1))
    replace(lookup(_TORCH + "DiagGaussian"), "sample", lambda self: self.dist.mean)
