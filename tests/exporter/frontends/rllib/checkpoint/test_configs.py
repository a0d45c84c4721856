import numpy as np

from rlexport.exporter.frontends.rllib.checkpoint import configs
from rlexport.exporter.frontends.rllib.checkpoint.configs import overridden, read_config
from rlexport.exporter.safe_load.stubs import Stub


def test_an_algorithm_config_gets_the_keys_of_its_dict():
    cls = Stub("ray.rllib.core.rl_module.default_model_config.DefaultModelConfig")
    model = Stub(cls.name, origin=cls, state={"fcnet_hiddens": [np.int64(8)]})
    config = read_config(Stub("PPOConfig", state={"framework_str": "torch", "_model_config": model}))
    assert config == {"framework": "torch", "_model_config": {"fcnet_hiddens": [8]}}
    assert type(config["_model_config"]["fcnet_hiddens"][0]) is int


def test_a_value_that_cannot_be_walked_is_cut_and_the_rest_is_kept(monkeypatch):
    monkeypatch.setattr(configs, "MAX_CONFIG_VALUES", 1000)
    cyclic, doubling = {}, []
    cyclic["self"] = cyclic
    for _ in range(30):
        doubling = [doubling, doubling]
    config = read_config({"env_config": cyclic, "table": [0] * 2000, "bomb": doubling, "model": {"dim": 84}})
    assert isinstance(config["env_config"]["self"], Stub)
    assert isinstance(config["table"], Stub)
    assert config["model"] == {"dim": 84}
    assert len(repr(config)) < 100_000


def test_overrides_merge_key_by_key():
    config = {"model": {"dim": 84, "fcnet_hiddens": [1, 2]}}
    assert overridden(config, {"model": {"fcnet_hiddens": [3]}}) == {
        "model": {"dim": 84, "fcnet_hiddens": [3]}
    }
    assert config["model"]["fcnet_hiddens"] == [1, 2]
