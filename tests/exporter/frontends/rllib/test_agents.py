"""Spaces and filters that are kept by agent, while the map from agents to modules is only a pickled function."""

import dataclasses

import pytest

import rlexport
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.frontend import checkpoint_ir
from rlexport.exporter.graph.writing import seal, write_graphs
from rlexport.exporter.options import ConvertOptions
from tests.cases import Case
from tests.server.zoo import plain
from tests.servers import serving
from tests.untidy import UNTIDY, assert_acts_as_recorded, convert

TEAM = Case("2.35.0-ppo-torch-module-team-1")


@pytest.fixture
def with_twin():
    """The real checkpoint, plus an agent like `left` whose filter saw other observations."""
    checkpoint = read_checkpoint(TEAM.checkpoint)
    checkpoint.agent_spaces["twin"] = checkpoint.agent_spaces["left"]
    (filters,) = [item.filters for item in checkpoint.policies["left"].observation_connectors if item.filters]
    filters["twin"] = dataclasses.replace(filters["left"], means=[filters["left"].means[0] + 1])
    return checkpoint


def test_each_agent_of_a_shared_module_gets_its_own_entry(with_twin, tmp_path):
    seal(tmp_path, write_graphs(tmp_path, checkpoint_ir(with_twin, ConvertOptions())))
    assert list(rlexport.Artifact(tmp_path).spec["policies"]) == ["left", "twin", "right"]
    TEAM.assert_matches(rlexport.load(tmp_path, policy="left"), "left")
    with pytest.raises(AssertionError):
        TEAM.assert_matches(rlexport.load(tmp_path, policy="twin"), "left")


def test_a_lone_agent_is_another_name_for_its_policy(with_twin, tmp_path):
    seal(tmp_path, write_graphs(tmp_path, checkpoint_ir(with_twin, ConvertOptions(agents={"twin": "left"}))))
    assert rlexport.load(tmp_path, policy="twin").name == "left"


def test_modules_that_fit_the_same_agents_are_paired_by_name_or_not_at_all(with_twin):
    with_twin.policies["other"] = with_twin.policies["left"]
    (assumption,) = checkpoint_ir(with_twin, ConvertOptions(policies=["left"])).policies["left"].assumptions
    assert assumption.settle == "--agent left=left"
    with pytest.raises(rlexport.Error, match="--agent AGENT=POLICY"):
        checkpoint_ir(with_twin, ConvertOptions(policies=["other"]))


def test_one_modules_folder_does_not_claim_every_agent():
    checkpoint = read_checkpoint(TEAM.checkpoint / "learner_group" / "learner" / "rl_module" / "right")
    assert (
        checkpoint_ir(checkpoint, ConvertOptions()).policies["right"].assumptions[0].settle
        == "--agent right=right"
    )


def test_an_unknown_agent_is_named(tmp_path):
    with pytest.raises(rlexport.Error, match="'middle'"):
        TEAM.convert(tmp_path / "model", agents={"middle": "left"})


def served_agents(checkpoint, **hints):
    policies = checkpoint_ir(checkpoint, ConvertOptions(**hints)).policies
    settles = {item.settle for policy in policies.values() for item in policy.assumptions}
    return {name: policy.agents for name, policy in policies.items()}, settles


def test_without_filters_agents_are_paired_by_spaces_then_by_names():
    league = read_checkpoint(UNTIDY / "random-opponent" / "checkpoint")
    assert served_agents(league) == ({"main": (), "main_v1": ()}, set())
    spaces, main = league.agent_spaces["x"], league.policies["main"]
    league.agent_spaces = {"agent_0": spaces, "agent_1": spaces}
    league.policies = {"shared": main}
    assert served_agents(league, strict=True) == ({"shared": ("agent_0", "agent_1")}, set())
    league.policies = {"p0": main, "p1": main}
    by_name = {"p0": ("agent_0",), "p1": ("agent_1",)}
    assert served_agents(league) == (by_name, {"--agent agent_0=p0 --agent agent_1=p1"})
    assert served_agents(league, strict=True) == ({"p0": (), "p1": ()}, set())


def test_an_integer_id_works_wherever_a_text_one_does(tmp_path):
    case = Case("2.3.1-ppo-torch-multi-agent")
    artifact = case.convert(tmp_path / "model", agents={0: "driver", 1: "signal"})
    step = case.episodes("signal")[0][0]
    assert rlexport.load(artifact, policy=1).name == rlexport.load(artifact, policy="1").name == "signal"
    with serving(artifact.path) as server, rlexport.connect(server.url, policy=1) as remote:
        case.assert_matches(remote, "signal")
        body = {"observation": plain(step["obs"]), "state": None}
        assert server.act(policy=1, **body) == server.act(policy="signal", **body)
    with pytest.raises(rlexport.Error, match=r"no policy True.*the agents '0', '1'"):
        rlexport.load(artifact, policy=True)


@pytest.mark.parametrize("name", ["first-agents-spaces", "shared-module-bounds"])
def test_actions_are_scaled_to_the_agents_bounds_and_not_the_modules(name, tmp_path):
    artifact, _ = convert(UNTIDY / name / "checkpoint", tmp_path / "model")
    for agent in "ab":
        assert_acts_as_recorded(rlexport.load(artifact, policy=agent), name, agent)


def test_one_agents_entry_does_not_play_an_agent_that_differs(tmp_path):
    artifact, _ = convert(
        UNTIDY / "shared-module-bounds" / "checkpoint", tmp_path / "model", agents={"a": "p"}
    )
    with pytest.raises(rlexport.Error, match="which policy plays the agent 'b'"):
        rlexport.load(artifact, multi_agent=True).episode().act({"b": [0, 0, 0, 0]})


def test_an_agents_id_may_be_a_numpy_integer(tmp_path):
    artifact, _ = convert(UNTIDY / "numpy-agent-ids" / "checkpoint", tmp_path / "model")
    assert_acts_as_recorded(rlexport.load(artifact, policy=1), "numpy-agent-ids", "1")
