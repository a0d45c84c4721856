"""`rlexport watch`."""

import logging
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rlexport.cli import play_options as shared
from rlexport.cli.engine_options import DeviceOption, EngineOption
from rlexport.cli.pairs import read_pairs, read_settings
from rlexport.cli.terminal import command_line
from rlexport.errors import Error


def watch(
    experiment: Annotated[
        str, Argument(help="A Tune experiment's or trial's folder. It need not exist yet.")
    ],
    output: Annotated[
        str,
        Option(
            "--output", "-o", metavar="MODELS", help="Publish to MODELS/NAME/VERSION, for `serve MODELS`."
        ),
    ],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model's name. By default, the experiment's.")
    ] = None,
    env: Annotated[
        str | None,
        Option("--env", metavar="ENV", help=f"{shared.ENV_HELP} Without it, Tune's metric decides."),
    ] = None,
    tensorboard: Annotated[
        str | None, Option(metavar="DIR", help="Write a TensorBoard run for each trial and policy.")
    ] = None,
    keep: Annotated[
        int | None, Option(metavar="N", help="Remove all but the newest N of the versions that it published.")
    ] = None,
    promote: Annotated[
        Literal["best", "all"], Option(help="Publish only an improvement, or every checkpoint.")
    ] = "best",
    metric: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="What must improve: return (the default), length, info/FIELD or a Tune metric.",
        ),
    ] = None,
    mode: Annotated[Literal["max", "min"], Option(help="Whether larger or smaller is better.")] = "max",
    policy: Annotated[str | None, Option(metavar="ID", help="The policy whose metric decides.")] = None,
    poll: Annotated[float, Option(metavar="SECONDS", help="How often to look for new checkpoints.")] = 2,
    once: Annotated[bool, Option("--once", help="Deal with the checkpoints that exist, and exit.")] = False,
    env_config: shared.EnvConfigOption = None,
    episodes: shared.EpisodesOption = 10,
    seed: shared.SeedOption = 0,
    max_steps: shared.MaxStepsOption = 100_000,
    explore: shared.ExploreOption = False,
    agent: shared.AgentOption = None,
    envs: shared.EnvsOption = None,
    workers: shared.WorkersOption = 0,
    ray: shared.RayOption = None,
    python: shared.PythonOption = None,
    engine: EngineOption = "auto",
    device: DeviceOption = "cpu",
    spaces: Annotated[
        Path | None, Option(metavar="FILE", help="As for convert. By default, those of --env.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="As for convert.")
    ] = None,
    code: Annotated[str | None, Option(metavar="FILE[:NAME]", help="As for convert.")] = None,
    strict: Annotated[bool, Option("--strict", help="As for convert.")] = False,
    log_level: shared.LogLevelOption = "info",
) -> None:
    """Convert and evaluate a running experiment's checkpoints, and publish the best."""
    from rlexport.exporter.frontends.rllib.tune.locate import list_checkpoints, no_checkpoint
    from rlexport.workflows.watch.options import make_plan
    from rlexport.workflows.watch.watcher import open_watcher

    shared.show_logs(log_level)
    plan = make_plan(
        experiment,
        output,
        name=name,
        env=env,
        tensorboard=tensorboard,
        keep=keep,
        promote=promote,
        metric=metric,
        mode=mode,
        policy=policy,
        poll=poll,
        env_config=shared.read_env_config(env_config),
        episodes=episodes,
        seed=seed,
        max_steps=max_steps,
        explore=explore,
        agents=read_pairs("--agent", agent, "AGENT=POLICY"),
        envs=envs,
        workers=workers,
        ray=ray,
        python=python,
        engine=engine,
        device=device,
        spaces=spaces,
        settings=read_settings(settings),
        code=code,
        strict=strict,
    )
    finish = threading.Event()
    if once:
        if not list_checkpoints(plan.experiment):
            raise no_checkpoint(plan.experiment)
        finish.set()
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stopping is this command's normal end.
    with suppress(*[KeyboardInterrupt] * (not once)), open_watcher(plan) as watcher:
        logging.getLogger("rlexport.watch").info(
            "Watching %s. Serve its versions with: %s", experiment, command_line("rlexport", "serve", output)
        )
        watcher.run(finish)
        for error in watcher.failures.values():
            raise Error(
                error.code, f"{len(watcher.failures)} of the checkpoints failed, as the log above tells."
            )
