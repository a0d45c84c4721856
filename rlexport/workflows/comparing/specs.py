"""Two specs side by side: which policies correspond, and how they differ."""

from rlexport.errors import brief
from rlexport.formats.spec import WEIGHTS_FILE, Spec
from rlexport.formats.summary import policy_rows
from rlexport.workflows.comparing.results import Difference
from rlexport.workflows.evaluation.policy_mapping import policy_mismatches


def counterpart(name: str, old: Spec, new: Spec) -> str | None:
    """Return the new policy that takes an old one's place: that of its name, or the only one for the only one."""
    if len(old.policies) == len(new.policies) == 1:
        return next(iter(new.policies))
    return name if name in new.policies else None


def reassigned(old: Spec, new: Spec) -> dict[str, tuple[str, str]]:
    """Return the old and the new policy of each agent that the new artifact gives to another."""
    before, after = (
        {agent: name for name, policy in spec.policies.items() for agent in policy.agents}
        for spec in (old, new)
    )
    return {
        agent: (name, after[agent])
        for agent, name in before.items()
        if agent in after and after[agent] != counterpart(name, old, new)
    }


def differences(old: Spec, new: Spec) -> list[Difference]:
    found, paired = [], {name: counterpart(name, old, new) for name in old.policies}
    for name, other in paired.items():
        if other != name:
            found.append(Difference(name, "policy", name, other or ""))
        if other is not None:
            before, after = _rows(old, name), _rows(new, other)
            gone, come = (
                [row for row in before if row not in after],
                [row for row in after if row not in before],
            )
            for label in dict.fromkeys(label for label, _ in gone + come):
                texts = ("\n".join(text for key, text in rows if key == label) for rows in (gone, come))
                found.append(Difference(name, label, *texts))
    return found + [
        Difference(name, "policy", "", name) for name in new.policies if name not in paired.values()
    ]


def space_changes(old: Spec, new: Spec) -> list[str]:
    """Return a sentence for each change that a caller of the old artifact would notice in the new one's spaces."""
    pairs = [(name, counterpart(name, old, new)) for name in old.policies]
    changes = []
    for name, other in dict.fromkeys([*pairs, *reassigned(old, new).values()]):
        if other is None:
            changes.append(f"NEW has no policy {brief(name)}.")
            continue
        policy = new.policies[other]
        if problems := policy_mismatches((policy.observation_space, policy.action_space), old.policies[name]):
            changes.append(f"NEW does not fit OLD's policy {brief(name)}: its {'; its '.join(problems)}.")
    return changes


def _rows(spec: Spec, name: str) -> list[tuple[str, str]]:
    policy = spec.policies[name]
    weights = spec.files[f"{policy.folder}/{WEIGHTS_FILE}"]
    return [*policy_rows(policy), ("weights", f"{weights.size:,} bytes, SHA-256 {weights.sha256[:12]}")]
