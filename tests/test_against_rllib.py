"""Every fixture gives the answers that RLlib's sampler gave."""

import pytest

import rlexport
from tests.cases import all_cases


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly], ids=lambda case: case.name
)
def test_matches(case, converted):
    for policy_id in case.facts["spaces"]:
        case.assert_matches(rlexport.load(converted(case.name), policy=policy_id), policy_id)
