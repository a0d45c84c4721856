"""Naming every part of a policy that is not RLlib's own, since its weights may look like a stock one's."""

from rlexport.errors import Error, brief, shell_word
from rlexport.exporter.frontends.rllib.actions import custom_action_connectors
from rlexport.exporter.frontends.rllib.algorithms import known_name
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.examples import example_network
from rlexport.exporter.frontends.rllib.module_stack.connectors import custom_connectors
from rlexport.exporter.frontends.rllib.notes import EXAMPLES, code_option, is_importable
from rlexport.exporter.frontends.rllib.policy_stack.exploration import EXPLORATIONS, exploration
from rlexport.exporter.frontends.rllib.policy_stack.inputs import CONNECTORS as POLICY_CONNECTORS
from rlexport.exporter.frontends.rllib.policy_stack.inputs import preprocessor_name
from rlexport.exporter.safe_load.stubs import class_name, short_name

_STOCK = "ray.rllib.algorithms."
_MODEL_OPTIONS = {
    "model.custom_model": "model",
    "policy_model.custom_model": "model",
    "model.custom_action_dist": "action distribution",
}


def custom_parts(context: Context) -> list[tuple[str, object]]:
    """Return the kind and name of each part that tracing the user's code can supply."""
    stored = context.stored
    if example_network(context):
        return []
    values = ((kind, context.settings.get(key, None)) for key, kind in _MODEL_OPTIONS.items())
    parts = [(kind, class_name(value) or value) for kind, value in values if value]
    if stored.module_class and not (
        stored.module_class.startswith(_STOCK) and known_name(stored.module_class)
    ):
        parts.append(("RLModule", stored.module_class))
    if stored.catalog_class and not stored.catalog_class.startswith(_STOCK):
        parts.append(("catalog", stored.catalog_class))
    if stored.container:
        parts.append(("MultiRLModule", stored.container.class_name))
    return parts


def is_traced(context: Context) -> bool:
    """Return whether the policy's network comes from the user's code.

    Files that record no config can't show that the model is custom, so there the user's word counts.
    """
    is_open = not (context.settings.recorded or context.stored.module_class or preprocessor_name(context))
    return context.options.code is not None and (is_open or bool(custom_parts(context)))


def refuse_custom_parts(context: Context) -> None:
    stored, notes = context.stored, context.notes

    def unsupported(kind: str, name: object) -> None:
        notes.refuse(
            Error(
                "unsupported", f"The {kind} {brief(name, 160)} is not supported, and it can change actions."
            )
        )

    def needs_code(kind: str, name: object, otherwise: str = "") -> None:
        if str(name).startswith(EXAMPLES):
            where = "It is one of Ray's examples"
        elif is_importable(str(name)):
            where = "Give --code its file or your project's folder. Or, in a folder from which it imports"
        else:
            where = "Name the file that defines it, or your project's folder"
        where += f": {code_option(str(name))}"
        message = f"The policy has a custom {kind}, {brief(name, 160)}, whose code is not in the checkpoint. {where}"
        if context.options.code is None:
            notes.refuse(Error("needs-code", message + otherwise))

    for kind, name in custom_parts(context):
        needs_code(kind, name)
    if (name := preprocessor_name(context)) and context.options.after not in (name, short_name(name)):
        needs_code("preprocessor", name, f"\nOr apply it yourself: --after {shell_word(name)}")
    if context.checkpoint.layout != "rlmodule":
        for connector in (stored.observation_connectors or []) + (stored.action_connectors or []):
            if connector.name not in POLICY_CONNECTORS:
                unsupported("connector", connector.name)
    elif stored.observation_connectors is not None:
        for connector in custom_connectors(context):
            after = shell_word(short_name(connector.name))
            needs_code(
                "connector",
                connector.name,
                f"\nOr apply it yourself, and keep the later steps: --after {after}",
            )
        for connector in custom_action_connectors(context):
            needs_code(
                "connector",
                connector.name,
                "\nOr take the module's own actions: --set module_to_env_connector=null",
            )
    runner = class_name(context.settings.get("env_runner_cls", None))
    if runner and not runner.startswith(
        ("ray.rllib.env.", "ray.rllib.evaluation.", _STOCK, "ray.rllib.offline.")
    ):
        notes.assume(
            f"The run sampled with its own EnvRunner, {brief(runner, 160)}. It is assumed to leave observations and "
            "actions as they are, which `rlexport verify --against` can check.",
            "--set env_runner_cls=null",
        )
    if not (stored.module_class or stored.is_migrated) and exploration(context) not in EXPLORATIONS:
        unsupported("exploration", exploration(context))
