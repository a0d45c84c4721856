"""The summary that `convert` and `inspect` print."""

from collections.abc import Mapping

from rlexport.cli.terminal import print_rows
from rlexport.formats.spec import PolicySpec, Source
from rlexport.formats.summary import Rows, policy_rows, source_rows


def print_summary(source: Source, policies: Mapping[str, PolicySpec]) -> None:
    """Policies that differ only in their weights and their agents are shown once."""
    print_rows(source_rows(source))
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, policy in policies.items():
        alike.setdefault(tuple(row for row in policy_rows(policy) if row[0] != "agents"), []).append(name)
    for shared, names in alike.items():
        rows: Rows = []
        if len(names) > 1:
            print_rows([("policies", f"{len(names)} alike: {', '.join(names)}")])
            served = [f"{agent} ({name})" for name in names for agent in policies[name].agents]
        else:
            if list(policies) != ["default_policy"]:
                print_rows([("policy", names[0])])
            served = list(policies[names[0]].agents)
        if served:
            rows.append(("agents", ", ".join(served)))
        print_rows([*rows, *shared], indent=2 if len(policies) == 1 else 4)
