"""What a checkpoint holds and what converting it would give, with nothing written."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlexport.exporter.building.graphs import plan_graphs, policy_spec
from rlexport.exporter.convert import is_keras_file
from rlexport.exporter.describing.algorithms import known_name
from rlexport.exporter.describing.context import Hints
from rlexport.exporter.describing.describe import describe, source_notes, without_networks
from rlexport.exporter.describing.environments import shown_env
from rlexport.exporter.reading.locate import passed_over_notes
from rlexport.exporter.reading.read import read_checkpoint
from rlexport.formats.errors import Error
from rlexport.formats.names import folder_name
from rlexport.formats.spec import PolicySpec, Source


@dataclass(frozen=True)
class Inspection:
    source: Source
    policies: dict[str, PolicySpec]
    refusals: dict[str, Error]


def inspect_checkpoint(path: Path) -> Inspection:
    if is_keras_file(path):
        from rlexport.exporter.describing import keras_models

        refusal = keras_models.needs_spaces(path, Hints())
        return Inspection(keras_models.keras_source(path), {}, {keras_models.POLICY_ID: refusal})
    checkpoint = read_checkpoint(path)
    names = [*checkpoint.algorithm_names, *(stored.class_name for stored in checkpoint.policies.values())]
    frameworks = (stored.config.get("framework") for stored in checkpoint.policies.values())
    source = Source(
        checkpoint=checkpoint.path.resolve().name,
        layout=checkpoint.layout,
        algorithm=next(filter(None, map(known_name, names)), "unknown algorithm"),
        framework=next((name for name in frameworks if isinstance(name, str)), "unknown framework"),
        ray_version=checkpoint.ray_version,
        env=shown_env(checkpoint.env),
        iteration=checkpoint.iteration,
        ignored=dict(checkpoint.ignored),
    )
    policies, refusals = {}, {}
    left_out = without_networks(checkpoint)
    notes = (*source_notes(checkpoint, left_out), *passed_over_notes(path, path, None))
    checkpoint.notes.clear()  # Or each refusal would repeat them.
    for policy_id in [name for name in checkpoint.policies if name not in left_out]:
        try:
            description = describe(checkpoint, Hints(policies=[policy_id]))
            for name, policy in description.policies.items():
                policies[name] = policy_spec(policy, plan_graphs(policy), folder_name(name))
            source = description.source
        except Error as error:
            refusals[policy_id] = error
    return Inspection(msgspec.structs.replace(source, notes=notes), policies, refusals)
