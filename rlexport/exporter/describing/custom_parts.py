"""Naming every part of a policy that is not RLlib's own, since its weights may look like a stock one's."""

from rlexport.exporter.describing.algorithms import known_name
from rlexport.exporter.describing.context import Context
from rlexport.exporter.describing.module_stack.connectors import is_built_in as is_module_connector
from rlexport.exporter.describing.policy_stack.exploration import EXPLORATIONS, exploration
from rlexport.exporter.describing.policy_stack.inputs import CONNECTORS as POLICY_CONNECTORS
from rlexport.exporter.reading.records import class_name
from rlexport.formats.errors import Error, brief

_STOCK = "ray.rllib.algorithms."
_MODEL_OPTIONS = {
    "model.custom_model": "model",
    "policy_model.custom_model": "model",
    "model.custom_preprocessor": "preprocessor",
    "model.custom_action_dist": "action distribution",
}


def refuse_custom_parts(context: Context) -> None:
    stored, settings, notes = context.stored, context.settings, context.notes

    def needs_code(kind: str, name: object) -> None:
        notes.refuse(
            Error(
                "needs-code",
                f"The policy has a custom {kind}, {brief(name, 160)}, whose code is not in the checkpoint. "
                "Name the file that defines it: --code model.py",
            )
        )

    def unsupported(kind: str, name: object) -> None:
        notes.refuse(
            Error(
                "unsupported", f"The {kind} {brief(name, 160)} is not supported, and it can change actions."
            )
        )

    for key, kind in _MODEL_OPTIONS.items():
        if value := settings.get(key, None):
            needs_code(kind, class_name(value) or value)
    if stored.module_class and not (
        stored.module_class.startswith(_STOCK) and known_name(stored.module_class)
    ):
        needs_code("RLModule", stored.module_class)
    if stored.catalog_class and not stored.catalog_class.startswith(_STOCK):
        needs_code("catalog", stored.catalog_class)
    for connector in (stored.observation_connectors or []) + (stored.action_connectors or []):
        if connector.name not in POLICY_CONNECTORS and not is_module_connector(connector):
            unsupported("connector", connector.name)
    if not stored.module_class and exploration(context) not in EXPLORATIONS:
        unsupported("exploration", exploration(context))
