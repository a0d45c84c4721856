"""Action masks that come with a request."""

import numpy as np
import pytest

from tests.cases import CARTPOLE, assert_same
from tests.contract.kinds import (
    CONTINUOUS,
    DQN,
    LSTM,
    MULTI_DISCRETE,
    NESTED_ACTIONS,
    observations,
    refused,
    steps,
)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def test_greedy_takes_the_best_that_is_allowed(opened):
    for step in steps(DQN):
        best, second, worst = np.argsort(step["dist_inputs"])[::-1]
        assert opened(DQN).act(step["obs"], action_mask=[1, 1, 1]) == best
        assert opened(DQN).act(step["obs"], action_mask=np.arange(3) != best) == second
        decision = opened(DQN).decide(step["obs"], action_mask=np.eye(3, dtype=np.int8)[worst])
        assert (decision.action, np.isfinite(decision.dist_inputs).sum()) == (worst, 1)


def test_exploring_follows_the_masked_distribution(opened):
    step, count = steps(MULTI_DISCRETE)[0], 1000
    parts = [[1, 0, 1], [0, 1], [1, 1, 0, 1]]
    logits = np.split(np.where(np.concatenate(parts), step["dist_inputs"], -np.inf), [3, 5])
    decisions = opened(MULTI_DISCRETE).decide_batch(
        [step["obs"]] * count,
        explore=True,
        seed=0,
        action_masks=[parts, np.concatenate(parts)] * (count // 2),
    )
    actions = np.array([decision.action for decision in decisions])
    for chosen, own in zip(actions.T, logits, strict=True):
        assert np.isfinite(own[chosen]).all()
        shares = np.bincount(chosen, minlength=len(own)) / count
        np.testing.assert_allclose(shares, np.exp(log_softmax(own)), atol=0.05)
    logps = sum(log_softmax(own)[chosen] for chosen, own in zip(actions.T, logits, strict=True))
    assert_same([decision.logp for decision in decisions], logps)


def test_a_batch_masks_each_row_by_itself(opened):
    step = steps(CARTPOLE)[0]
    actions = opened(CARTPOLE).act_batch([step["obs"]] * 3, action_masks=[[1, 0], None, [False, True]])
    assert actions == [0, step["action"], 1]
    with refused("bad-argument", "row 1", "allows nothing"):
        opened(CARTPOLE).act_batch([step["obs"]] * 2, action_masks=[[1, 0], [0, 0]])


def test_the_action_that_was_sent_is_remembered(opened, reference):
    first, second = steps(LSTM)[:2]
    after = {}
    for seed in range(40):  # Here the graph itself remembers what it drew.
        episode = reference(LSTM).episode(explore=True, seed=seed)
        action = episode.act(first["obs"])
        after[action] = episode.decide(second["obs"], second["reward"]).dist_inputs
    assert len(after) == 3 and not np.allclose(after[0], after[1], atol=1e-3)
    for action, expected in after.items():
        episode = opened(LSTM).episode()
        assert episode.act(first["obs"], action_mask=np.arange(3) == action) == action
        assert_same(episode.decide(second["obs"], second["reward"]).dist_inputs, expected)


@pytest.mark.parametrize(
    ("name", "mask", "code", "words"),
    [
        (CARTPOLE, [0, 0], "bad-argument", "allows nothing"),
        (CARTPOLE, [1], "bad-argument", "2 ones and zeros"),
        (CARTPOLE, [0, -1e9], "bad-argument", "2 ones and zeros"),
        (CARTPOLE, ["1", "0"], "bad-argument", "2 ones and zeros"),
        (CARTPOLE, 1, "bad-argument", "2 ones and zeros"),
        (MULTI_DISCRETE, [[1, 1, 1], [0, 0], [1, 1, 1, 1]], "bad-argument", "nothing in entry 1"),
        (MULTI_DISCRETE, [[1, 1], [1, 1, 1], [1, 1, 1, 1]], "bad-argument", "[3, 2, 4]"),
        (CONTINUOUS, [1], "unsupported", "not Discrete or MultiDiscrete"),
        (NESTED_ACTIONS, [1], "unsupported", "not Discrete or MultiDiscrete"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(opened, name, mask, code, words):
    with refused(code, words):
        opened(name).act(observations(name)[0], action_mask=mask)
