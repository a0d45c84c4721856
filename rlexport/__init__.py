"""Convert RLlib checkpoints to portable artifacts, and run them without Ray.

The names here are the whole public API. Every submodule is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from rlexport.client.remote import connect as connect
    from rlexport.errors import Error as Error
    from rlexport.exporter.convert import convert as convert
    from rlexport.formats.artifact import Artifact as Artifact
    from rlexport.runtime.local import load as load
    from rlexport.runtime.multi_agent import MultiAgentEpisode as MultiAgentEpisode
    from rlexport.runtime.multi_agent import MultiAgentPolicy as MultiAgentPolicy
    from rlexport.runtime.policy import Decision as Decision
    from rlexport.runtime.policy import Episode as Episode
    from rlexport.runtime.policy import Policy as Policy
    from rlexport.workflows.comparing.compare import compare as compare
    from rlexport.workflows.comparing.results import Comparison as Comparison
    from rlexport.workflows.evaluation.evaluate import evaluate as evaluate
    from rlexport.workflows.evaluation.results import Evaluation as Evaluation
    from rlexport.workflows.ray_serve import ray_serve_app as ray_serve_app
    from rlexport.workflows.warm_start.start import warm_start as warm_start
    from rlexport.workflows.warm_start.start import warm_start_config as warm_start_config
    from rlexport.workflows.watch.background import Watch as Watch
    from rlexport.workflows.watch.background import watch as watch
    from rlexport.workflows.watch.background import watch_callback as watch_callback

# Imported on first use, so that `load` never pays for the exporter or the server.
_HOMES = {
    "Artifact": "formats.artifact",
    "Comparison": "workflows.comparing.results",
    "Decision": "runtime.policy",
    "Episode": "runtime.policy",
    "Error": "errors",
    "Evaluation": "workflows.evaluation.results",
    "MultiAgentEpisode": "runtime.multi_agent",
    "MultiAgentPolicy": "runtime.multi_agent",
    "Policy": "runtime.policy",
    "Watch": "workflows.watch.background",
    "compare": "workflows.comparing.compare",
    "connect": "client.remote",
    "convert": "exporter.convert",
    "evaluate": "workflows.evaluation.evaluate",
    "load": "runtime.local",
    "ray_serve_app": "workflows.ray_serve",
    "warm_start": "workflows.warm_start.start",
    "warm_start_config": "workflows.warm_start.start",
    "watch": "workflows.watch.background",
    "watch_callback": "workflows.watch.background",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlexport' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"rlexport.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
