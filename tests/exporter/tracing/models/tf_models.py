"""TFModelV2s as users write them. They run on Ray 1.0 and later."""

import numpy as np
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork
from ray.rllib.models.tf.recurrent_net import RecurrentNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.utils.framework import try_import_tf

_, tf, _ = try_import_tf()
layers = tf.keras.layers


class Masked(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        own = obs_space.original_space["own"]
        self.inner = FullyConnectedNetwork(own, action_space, num_outputs, model_config, "inner")

    def forward(self, input_dict, state, seq_lens):
        logits, _ = self.inner({"obs": input_dict["obs"]["own"]})
        return logits + tf.maximum(tf.math.log(input_dict["obs"]["action_mask"]), tf.float32.min), state

    def value_function(self):
        return self.inner.value_function()


class Lstm(RecurrentNetwork):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        steps, lengths = layers.Input((None, obs_space.shape[0])), layers.Input((), dtype=tf.int32)
        state = [layers.Input((6,)), layers.Input((6,))]
        features, *next_state = layers.LSTM(6, return_sequences=True, return_state=True)(
            layers.Dense(8, "tanh")(steps), mask=tf.sequence_mask(lengths), initial_state=state
        )
        outputs = [layers.Dense(num_outputs)(features), layers.Dense(1)(features), *next_state]
        self.network = tf.keras.Model([steps, lengths, *state], outputs)

    def get_initial_state(self):
        return [np.zeros(6, np.float32), np.zeros(6, np.float32)]

    def forward_rnn(self, inputs, state, seq_lens):
        logits, self.values, *next_state = self.network([inputs, seq_lens, *state])
        return logits, next_state

    def value_function(self):
        return tf.reshape(self.values, [-1])


class Trunk(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **kwargs):
        super().__init__(obs_space, action_space, num_outputs or 11, model_config, name)
        obs = layers.Input(obs_space.shape)
        features = layers.Dropout(0.2)(layers.Dense(13, "gelu")(obs), training=False)
        self.trunk = tf.keras.Model(obs, layers.Dense(self.num_outputs)(features))

    def forward(self, input_dict, state, seq_lens):
        return self.trunk(input_dict["obs_flat"]), state


for model in (Masked, Lstm, Trunk):
    ModelCatalog.register_custom_model(model.__name__.lower(), model)
