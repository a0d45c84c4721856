import numpy as np
import pytest

import rlexport
from tests.cases import Case
from tests.exporter.editing import SOURCE, edited


def policy_spec(artifact):
    return next(iter(artifact.spec["policies"].values()))


def test_a_newer_release_converts_under_the_newest_rules(tmp_path):
    with pytest.warns(UserWarning, match="Ray 3.4.0 is newer"):
        artifact = rlexport.convert(edited(tmp_path, ray_version="3.4.0"), tmp_path / "model")
    SOURCE.assert_matches(rlexport.load(artifact))


def test_a_nightly_build_is_dated_by_its_files(tmp_path):
    artifact = rlexport.convert(edited(tmp_path, ray_version="3.0.0.dev0"), tmp_path / "model", strict=True)
    SOURCE.assert_matches(rlexport.load(artifact))


def test_a_policy_class_of_the_users_is_an_assumption(tmp_path):
    checkpoint = edited(tmp_path, lambda state: state["policy_spec"].update(policy_class="MyPolicy"))
    with pytest.warns(UserWarning, match="'MyPolicy', is not RLlib's own"):
        SOURCE.assert_matches(rlexport.load(rlexport.convert(checkpoint, tmp_path / "model")))


def test_a_class_of_the_users_with_rllibs_name_is_an_assumption_too(tmp_path):
    checkpoint = edited(
        tmp_path, lambda state: state["policy_spec"].update(policy_class="mine.PPOTorchPolicy")
    )
    with pytest.warns(UserWarning, match="'mine.PPOTorchPolicy', is not RLlib's own"):
        rlexport.convert(checkpoint, tmp_path / "model")


def test_an_env_runner_of_the_users_is_an_assumption(tmp_path):
    checkpoint = edited(tmp_path, env_runner_cls="<class 'mine.Runner'>")
    with pytest.warns(UserWarning, match="its own EnvRunner, 'mine.Runner'"):
        rlexport.convert(checkpoint, tmp_path / "model")
    settled = rlexport.convert(
        checkpoint, tmp_path / "settled", settings={"env_runner_cls": None}, strict=True
    )
    SOURCE.assert_matches(rlexport.load(settled))


def test_a_module_alone_may_have_had_connectors(converted):
    (assumption,) = policy_spec(converted("2.61.0-ppo-torch-module-only"))["assumptions"]
    assert assumption["settle"] == "--set env_to_module_connector=null"


def test_curiosity_networks_are_left_out(tmp_path):
    extra = {"_curiosity_feature_net._logits._model.0.weight": np.ones((2, 2), "f")}
    checkpoint = edited(
        tmp_path, lambda state: state["weights"].update(extra), exploration_config={"type": "Curiosity"}
    )
    SOURCE.assert_matches(rlexport.load(rlexport.convert(checkpoint, tmp_path / "model")))


def test_dict_order_is_an_assumption_where_both_orders_fit(tmp_path):
    case = Case("1.4.1-ppo-torch-bare")
    one, three = ({"type": "Box", "shape": [size]} for size in (1, 3))
    space = {"type": "Dict", "spaces": {"b": one, "a": one, "c": three}}
    spaces = {**case.facts["spaces"]["default_policy"], "observation": space}
    step = case.episodes()[0][0]
    first, second, *rest = step["obs"]
    for order, obs in [(None, {"a": first, "b": second}), ("space", {"b": first, "a": second})]:
        artifact = case.convert(
            tmp_path / str(order), spaces=spaces, settings={"dict_order": order} if order else {}
        )
        assert any("dict_order" in item["settle"] for item in policy_spec(artifact)["assumptions"]) == (
            order is None
        )
        found = rlexport.load(artifact).decide({**obs, "c": rest}).dist_inputs
        np.testing.assert_allclose(found, step["dist_inputs"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("2.61.0-dreamerv3-torch-pendulum", "latent state"), ("0.7.3-ppo-tf-meanstd", "always samples")],
)
def test_deviations_are_kept(converted, name, cause):
    (deviation,) = policy_spec(converted(name))["deviations"]
    assert cause in deviation


def test_atari_wrappers_are_listed(converted):
    wrappers = policy_spec(converted("2.61.0-ppo-torch-old-stack-atari"))["env_wrappers"]
    assert [item["name"] for item in wrappers] == [
        "NoopReset",
        "EpisodicLife",
        "FireReset",
        "WarpFrame",
        "FrameStack",
    ]
    assert wrappers[3]["arguments"] == {"size": 42}


def test_a_filter_that_has_seen_nothing_is_an_assumption(converted, tmp_path):
    case = Case("2.6.3-bc-torch-mlp-4")
    assert "seen no observations" in policy_spec(converted(case.name))["assumptions"][0]["message"]
    without = case.convert(tmp_path / "model", settings={"observation_filter": "NoFilter"}, strict=True)
    assert "filter.mean" not in rlexport.load(without).weights
