"""RLModules and catalogs as users write them. They run on Ray 2.40 and later."""

import torch
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule  # noqa: F401
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule  # noqa: F401
from ray.rllib.examples.rl_modules.classes.tiny_atari_cnn_rlm import TinyAtariCNN  # noqa: F401


def doubled(head):
    """The weights keep their names and shapes, so only the code shows the difference."""
    head.register_forward_hook(lambda _, __, outputs: 2 * torch.tanh(outputs))
    return head


class DoublingCatalog(PPOCatalog):
    def build_pi_head(self, framework):
        return doubled(super().build_pi_head(framework))


class DoublingQCatalog(DQNCatalog):
    def build_af_head(self, framework):
        return doubled(super().build_af_head(framework))


class DoublingSacCatalog(SACCatalog):
    def build_pi_head(self, framework):
        return doubled(super().build_pi_head(framework))
