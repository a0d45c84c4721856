"""`rlexport eval`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rlexport.cli import play_options as shared
from rlexport.cli.engine_options import DeviceOption, EngineOption
from rlexport.cli.pairs import read_pairs
from rlexport.cli.terminal import print_json, print_rows, print_table


def evaluate(
    artifact: Annotated[str, Argument(help="An artifact: a folder, an archive or a URL.")],
    env: Annotated[str, Option("--env", metavar="ENV", help=shared.ENV_HELP)],
    env_config: shared.EnvConfigOption = None,
    episodes: shared.EpisodesOption = 10,
    seed: shared.SeedOption = 0,
    max_steps: shared.MaxStepsOption = 100_000,
    explore: shared.ExploreOption = False,
    policy: Annotated[
        str | None,
        Option(metavar="ID", help="The policy to play, or that of the agents that --agent leaves out."),
    ] = None,
    agent: shared.AgentOption = None,
    envs: shared.EnvsOption = None,
    workers: shared.WorkersOption = 0,
    ray: shared.RayOption = None,
    python: shared.PythonOption = None,
    engine: EngineOption = "auto",
    device: DeviceOption = "cpu",
    log_level: shared.LogLevelOption = "warning",
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON, with every episode.")] = False,
) -> None:
    """Play episodes with an artifact, and report the mean return."""
    from rlexport.workflows.evaluation.evaluate import evaluate
    from rlexport.workflows.evaluation.results import return_text

    shared.show_logs(log_level)
    with shared.stdout_kept_clean():
        result = evaluate(
            artifact,
            env,
            env_config=shared.read_env_config(env_config),
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            explore=explore,
            policy=policy,
            agents=read_pairs("--agent", agent, "AGENT=POLICY"),
            envs=envs,
            workers=workers,
            ray=ray,
            python=python,
            engine=engine,
            device=device,
            progress=sys.stderr.isatty(),
        )
    if as_json:
        print_json(result.to_dict())
        return
    rows = [
        (
            "episodes",
            f"{episodes}, from the seed {seed}" + f"; {result.capped} cut off" * bool(result.capped),
        ),
        ("mean return", return_text(result)),
        ("range", f"{min(result.returns):.5g} to {max(result.returns):.5g}"),
        ("mean length", f"{result.mean_length:.5g}"),
    ]
    print_rows(rows, indent=0)
    if result.agents:
        print()
        print_table(
            ("policy", "mean return of an agent", "agents"),
            ((name, return_text(part), ", ".join(part.agents)) for name, part in result.policies.items()),
        )
