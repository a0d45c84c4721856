"""The summary that `convert` and `inspect` print."""

from collections.abc import Mapping

from rlexport.cli.terminal import print_rows
from rlexport.formats.spec import PolicySpec, Source
from rlexport.formats.summary import policy_rows, source_rows


def print_summary(source: Source, policies: Mapping[str, PolicySpec]) -> None:
    print_rows(source_rows(source))
    for name, policy in policies.items():
        if list(policies) != ["default_policy"]:
            print_rows([("policy", name)])
        print_rows(policy_rows(policy), indent=2 if len(policies) == 1 else 4)
