"""The stored connector pipelines of both API stacks, and the observation filters in and beside them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.configs import agent_id, plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.connector_folders import (
    FILTER,
    ConnectorFolder,
    filter_ran,
    in_running_order,
    require_no_lost_filter,
    without_leftovers,
)
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    COPY_AGAIN,
    load_dict,
    quoted,
    state_file,
    subfolders,
    wrap_errors,
)
from rlexport.exporter.frontends.rllib.checkpoint.spaces import dict_members, is_space, read_space
from rlexport.exporter.frontends.rllib.checkpoint.stored import Connector, Filter
from rlexport.exporter.safe_load.constructors import as_array
from rlexport.exporter.safe_load.limits import Budget
from rlexport.exporter.safe_load.stubs import Stub, class_name, kind_of
from rlexport.formats.spaces import Leaf, leaves

CONSTRUCTOR_FILE = "class_and_ctor_args.pkl"
_POLICY_PIPELINES = ("AgentConnectorPipeline", "ActionConnectorPipeline")
_POLICY_FILTERS = (
    "MeanStdObservationFilterAgentConnector",
    "ConcurrentMeanStdObservationFilterAgentConnector",
)
_FILTER = "ray.rllib.connectors.env_to_module.mean_std_filter.MeanStdFilter"
_RLLIBS = ("ray.rllib.connectors.", "ray.rllib.algorithms.")
_PIPELINES = (
    "ray.rllib.connectors.connector_pipeline_v2.ConnectorPipelineV2",
    "ray.rllib.connectors.env_to_module.env_to_module_pipeline.EnvToModulePipeline",
    "ray.rllib.connectors.module_to_env.module_to_env_pipeline.ModuleToEnvPipeline",
)


def read_policy_connectors(stored: Any) -> list[Connector]:
    """Read one side of a Policy's `connector_configs`: nested pairs of a name and its parameters."""
    budget = Budget("a pipeline")

    def walk(pair: Any, depth: int) -> Iterator[Connector]:
        budget.visit(depth)
        name, parameters = pair
        if not isinstance(name, str):
            raise ValueError(f"a connector's name is stored as {kind_of(name)}")
        if name in _POLICY_PIPELINES:
            for child in parameters:
                yield from walk(child, depth + 1)
        elif name in _POLICY_FILTERS:
            yield Connector(name, filters={None: read_filter_state(parameters)})
        else:
            yield Connector(name, plain_dict(parameters) if isinstance(parameters, dict) else {})

    return [] if stored is None else list(walk(stored, 0))


@dataclass(frozen=True)
class Pipeline:
    connectors: list[Connector]
    in_order: bool
    spaces: tuple[Any, ...]  # The observation and action space that it takes, still as they are stored.
    leftovers: list[Path]  # The folders of connectors that only an earlier save had.


def read_constructor(folder: Path) -> tuple[Any, tuple[Any, ...], dict[Any, Any]]:
    """Return the class of a checkpointed component, its positional arguments and its keyword arguments."""
    with wrap_errors(folder / CONSTRUCTOR_FILE):
        return constructor_parts(load_dict(folder / CONSTRUCTOR_FILE))


def constructor_parts(stored: dict[Any, Any]) -> tuple[Any, tuple[Any, ...], dict[Any, Any]]:
    args, kwargs = stored["ctor_args_and_kwargs"]
    return stored["class"], tuple(args), dict(kwargs)


def read_pipeline(folder: Path, *, has_own: bool, is_multi_agent: bool) -> Pipeline:
    """Read a ConnectorV2 pipeline's folder. `has_own` is whether the config adds connectors to the usual ones."""
    _, spaces, kwargs = read_constructor(folder)
    in_order, saved, is_certain = "connectors" in kwargs, subfolders(folder), True
    with wrap_errors(folder):
        if in_order:
            listed = kwargs["connectors"]
            names = {(class_name(cls) or "").rpartition(".")[2] for cls, _, _ in listed}
            live = [child for child in saved if child.name in names]
        else:  # Before Ray 2.39 there is only a folder for each, and its arguments are just the spaces.
            live, is_certain = _live_folders(folder, saved, _leaves_taken(spaces), has_own, is_multi_agent)
            listed = [(read_constructor(child)[0], (), {}) for child in live]
        connectors = list(_walk(listed, folder, Budget("a pipeline"), 0))
    if not is_certain:
        connectors = [replace(item, may_be_leftover=item.name == _FILTER) for item in connectors]
    return Pipeline(connectors, in_order, spaces, [child for child in saved if child not in live])


def _live_folders(
    pipeline: Path, folders: list[Path], given: list[Leaf], has_own: bool, is_multi_agent: bool
) -> tuple[list[Path], bool]:
    """Return the connectors' folders of the last save in order, and whether that is certain of the filter's."""
    saved = []
    for folder in folders:
        cls, spaces, _ = read_constructor(folder)
        is_custom = not (class_name(cls) or "").startswith(_RLLIBS)
        saved.append(ConnectorFolder(folder, is_custom, _leaves_taken(spaces)))
    others = without_leftovers(saved, given, has_own=has_own, is_multi_agent=is_multi_agent)
    if own := next((item for item in saved if item.path.name == FILTER), None):
        clip = next(iter(_filters(own.path).values())).clip
        if (ran := filter_ran(own.path, clip, others, given, has_own=has_own)) is not False:
            return in_running_order([*others, own], given, clip), ran is True
    if has_own:
        require_no_lost_filter(pipeline, others, given)
    return in_running_order(others, given, None), True


def _leaves_taken(spaces: tuple[Any, ...]) -> list[Leaf]:
    """Return the supported leaves of a connector's observation space, which may be a Dict by any agent ids."""
    found: list[Leaf] = []
    for stored in filter(is_space, spaces[:1]):
        for member in (dict_members(stored) or {None: stored}).values():
            with suppress(Error):
                found += [leaf for _, leaf in leaves(read_space(member))]
    return found


def _walk(listed: Any, folder: Path, budget: Budget, depth: int) -> Iterator[Connector]:
    has_filter = False
    for cls, args, kwargs in listed:
        budget.visit(depth)
        if (name := class_name(cls)) is None:
            raise ValueError(f"a connector's class is stored as {kind_of(cls)}")
        own_folder = folder / name.rpartition(".")[2]  # Used only for RLlib's own names.
        if name in _PIPELINES and "connectors" in kwargs:
            yield from _walk(kwargs["connectors"], own_folder, budget, depth + 1)
            continue
        if name == _FILTER and has_filter:
            raise Error(
                "unsupported",
                "The pipeline has two MeanStdFilters. RLlib saves both into one folder, so the statistics "
                "of the first are lost.",
            )
        has_filter |= name == _FILTER
        plain = plain_dict({"args": tuple(args), "kwargs": dict(kwargs)})
        filters = _filters(own_folder) if name == _FILTER else {}
        state = {} if name.startswith(_RLLIBS) else _state(folder, own_folder.name)
        yield Connector(name, dict(plain["kwargs"]), tuple(plain["args"]), filters, state)


def _state(pipeline: Path, name: str) -> dict[str, Any]:
    files = (state_file(folder, "state") for folder in subfolders(pipeline) if folder.name == name)
    file = next(files, None)
    return plain_dict(load_dict(file)) if file else {}


def _filters(folder: Path) -> dict[str | None, Filter]:
    if (file := state_file(folder, "state")) is None:
        raise Error(
            "corrupt", f"The MeanStdFilter's statistics are missing from {quoted(folder)}. {COPY_AGAIN}"
        )
    with wrap_errors(file):
        states = load_dict(file).items()
        return {
            None if agent is None else agent_id(agent): read_filter_state(state) for agent, state in states
        }


_PACKAGE = "ray.rllib.utils.filter."
_STATISTICS = ("running_stats", "rs")
_COUNT = ("num_pushes", "_n")
_MEAN = ("mean_array", "_M")
_SUM_OF_SQUARES = ("sum_sq_diff_array", "std_array", "_S")  # `std_array` never held a deviation.
_DEMEAN = ("demean", "de_mean_to_zero")
_DESTD = ("destd", "de_std_to_one")
_CLIP = ("clip", "clip_by_value")


def read_filter(stored: object) -> Filter | None:
    """Read a pickled filter object. None means that it changes nothing."""
    name = stored.name if isinstance(stored, Stub) else None
    if stored is None or name == f"{_PACKAGE}NoFilter":
        return None
    if isinstance(stored, Stub) and name in (
        f"{_PACKAGE}MeanStdFilter",
        f"{_PACKAGE}ConcurrentMeanStdFilter",
    ):
        return read_filter_state(stored.attributes)
    raise Error(
        "unsupported",
        f"The observation filter {kind_of(stored)} is not supported. Only RLlib's MeanStdFilter is.",
    )


def read_filter_state(fields: dict[Any, Any]) -> Filter:
    """Read a MeanStdFilter's attributes, or the state that a connector makes of them."""
    budget = Budget("a filter")
    leaves = list(_leaves(_field(fields, _STATISTICS), budget, 0))
    counts = {int(_field(leaf, _COUNT)) for leaf in leaves}
    if len(counts - {0}) > 1:  # A leaf that the filter passes through counts nothing.
        raise ValueError("its parts have seen different numbers of observations")
    means, sums = [], []
    for leaf in leaves:
        means.append(as_array(_field(leaf, _MEAN)))
        sums.append(as_array(_field(leaf, _SUM_OF_SQUARES)))
        budget.count(max(means[-1].size, sums[-1].size))
    if [mean.shape for mean in means] != [total.shape for total in sums]:
        raise ValueError("its means and its sums of squares differ in shape")
    if not all(np.isfinite(array).all() for array in means + sums):
        raise Error(
            "not-finite",
            "The observation filter's statistics hold NaN or infinity: the environment gave such an "
            "observation in training. Use an earlier checkpoint.",
        )
    clip = _field(fields, _CLIP)
    return Filter(
        count=max(counts),
        means=means,
        sums_of_squares=sums,
        demean=bool(_field(fields, _DEMEAN)),
        destd=bool(_field(fields, _DESTD)),
        clip=float(clip) if clip else None,  # RLlib takes 0 for no clipping too.
    )


def _field(fields: dict[Any, Any], names: tuple[str, ...]) -> Any:
    return fields[next((name for name in names if name in fields), names[0])]


def _leaves(stored: Any, budget: Budget, depth: int) -> Iterator[dict[Any, Any]]:
    budget.visit(depth)
    if isinstance(stored, Stub):
        yield stored.attributes
    elif isinstance(stored, dict) and "num_pushes" in stored and "mean_array" in stored:
        yield stored
    elif isinstance(stored, dict | list | tuple):
        for item in [stored[key] for key in sorted(stored)] if isinstance(stored, dict) else stored:
            yield from _leaves(item, budget, depth + 1)
    else:
        raise ValueError(f"its statistics are stored as {kind_of(stored)}")
