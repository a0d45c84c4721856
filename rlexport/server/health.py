"""Whether this worker's engines still work."""

import logging

from rlexport.errors import Error, brief
from rlexport.runtime.engines.memory import is_out_of_memory
from rlexport.runtime.probes import recheck_probes
from rlexport.runtime.runner import Runner

log = logging.getLogger("rlexport")


class Health:
    """A failure is final: after some CUDA errors, nothing in the process can use the GPU again."""

    def __init__(self) -> None:
        self.failed = False

    def check(self, runner: Runner) -> bool:
        """Replay the probes of an engine that raised an unexpected error. Return whether the worker is sound."""
        try:
            recheck_probes(runner.bundle, runner.engine)
        except Error as error:
            if error.code == "mismatch" and not is_out_of_memory(error.__cause__ or error):
                self.failed = True
                log.error(
                    "This worker must be replaced. Policy %s: %s", brief(runner.bundle.policy_id), error
                )
        return not self.failed

    def require(self) -> None:
        if self.failed:
            raise failed_error()


def failed_error() -> Error:
    return Error("no-device", "This worker's engine has failed, and it is being replaced. Try again shortly.")
