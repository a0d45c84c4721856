"""Every fixture gives the answers that RLlib's sampler gave."""

import re
from pathlib import Path

import pytest

import rlexport
from tests.cases import all_cases


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly], ids=lambda case: case.name
)
def test_matches(case, converted):
    for policy_id in case.facts["spaces"]:
        case.assert_matches(rlexport.load(converted(case.name), policy=policy_id), policy_id)


def test_the_manual_counts_these_fixtures():
    built_in = [case for case in all_cases() if not case.is_traced]
    matching = sum(case.converts_plainly for case in built_in)
    counts = rf"{len(built_in)} \w+ .*{matching} match.*, {len(built_in) - matching} are refused"
    for page in ("README.md", "docs/support.md"):
        assert re.search(counts, (Path(__file__).parents[1] / page).read_text()), page
