"""`rlexport verify`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlexport.cli.terminal import print_table, printable
from rlexport.errors import Error, listing
from rlexport.workflows.verify.options import VerifyOptions

if TYPE_CHECKING:
    from rlexport.formats.artifact import Bundle
    from rlexport.workflows.verify.against import Verdict


def verify(
    artifact: Annotated[
        str, Argument(help="An artifact or a folder of versions: a path, an archive or a URL.")
    ],
    against: Annotated[
        str | None,
        Option(
            metavar="CHECKPOINT", help="Also compare with the real RLlib, which unpickles this checkpoint."
        ),
    ] = None,
    policy: Annotated[list[str] | None, Option(metavar="ID", help="Only this policy. Repeatable.")] = None,
    *,
    options: VerifyOptions,
) -> None:
    from rlexport.formats.artifact import check_files, read_bundle
    from rlexport.formats.fetching import fetched_artifact
    from rlexport.storage.paths import without_secrets

    if against is None and (options.python or options.code or options.wrappers or options.settings):
        raise Error(
            "bad-argument",
            "--python, --code, --wrappers and --set are for --against CHECKPOINT, which is missing.",
        )
    with fetched_artifact(artifact, training=True) as folder:
        spec = check_files(folder)
        bundles = [read_bundle(folder, name, spec) for name in dict.fromkeys(policy or spec.policies)]
    shown = printable(without_secrets(artifact))
    print(f"The files of {shown} (id {spec.id}) have the hashes that its spec lists.\n")
    failures = _check_probes(bundles)
    verdict = None
    if against is not None:
        verdict = _ask_rllib(bundles, against, options)
        failures += _check_verdict(verdict)
    if failures:
        raise Error("mismatch", "\n".join([*failures, *(verdict.unchecked if verdict else ())]))
    if verdict is None:
        print("\nPassed. Only --against CHECKPOINT shows that the artifact acts as RLlib does.")
    elif verdict.unchecked:
        lines = [
            "The answers agree, but RLlib had to be given the same guesses as the artifact.",
            *verdict.unchecked,
        ]
        raise Error("needs-settings", "\n".join(lines))
    else:
        print(f"\nPassed: the artifact acts as RLlib does, in Ray {printable(verdict.ray_version)}.")


def _check_probes(bundles: list["Bundle"]) -> list[str]:
    from rlexport.workflows.verify.engines import probe_everywhere

    results = [(bundle.policy_id, result) for bundle in bundles for result in probe_everywhere(bundle)]
    print_table(
        ["policy", "engine", "device", "probes"],
        ([name, result.engine, result.device, result.outcome] for name, result in results),
    )
    failures = [result.outcome for _, result in results if result.failed]
    passed = {name for name, result in results if result.passed}
    if untried := [bundle.policy_id for bundle in bundles if bundle.policy_id not in passed]:
        failures.append(f"No engine here has passed the probes of {listing(untried)}.")
    return failures


def _ask_rllib(bundles: list["Bundle"], against: str, options: VerifyOptions) -> "Verdict":
    from rlexport.exporter.frontends.rllib.tune.locate import locate
    from rlexport.exporter.frontends.rllib.tune.trials import fetched
    from rlexport.isolation.launcher import find_python
    from rlexport.runtime.local import LocalPolicy
    from rlexport.runtime.options import EngineOptions
    from rlexport.workflows.verify.against import verify_against

    interpreter = find_python(options.python)
    policies = {bundle.policy_id: LocalPolicy(bundle, EngineOptions()) for bundle in bundles}
    with fetched(against) as root:
        checkpoint = locate(root)
        sys.stdout.flush()
        print(
            f"\nRLlib now unpickles {printable(str(checkpoint))} and any config beside it, under "
            f"{printable(interpreter)}. Unlike converting, that runs whatever code those files hold.",
            file=sys.stderr,
            flush=True,
        )
        return verify_against(bundles[0].spec, policies, checkpoint, options)


def _check_verdict(verdict: "Verdict") -> list[str]:
    from rlexport.runtime.probes import TOLERANCE

    outputs = ("action", "dist_inputs", "value")
    print(
        f"\nThe largest differences from Ray {printable(verdict.ray_version)}'s sampler ({TOLERANCE} is allowed):"
    )
    rows, failures = [], []
    for name, found in verdict.comparisons.items():
        share = f"{found.equal_actions}/{found.steps} ({100 * found.equal_actions // found.steps}%)"
        rows.append(
            [
                name,
                share,
                *(f"{found.differences[key]:.2g}" if key in found.differences else "-" for key in outputs),
            ]
        )
        if found.first_mismatch:
            failures.append(f"{listing([name])} does not act as RLlib does. In {found.first_mismatch}.")
        elif not found.varies:
            failures.append(
                f"RLlib gave {listing([name])} the same answer on every step, so agreeing with it shows nothing. "
                "Try more --episodes."
            )
    print_table(["policy", "equal actions", *outputs], rows)
    for note in verdict.notes:
        print(f"note: {printable(note)}")
    return failures
