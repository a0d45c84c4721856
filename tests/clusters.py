"""A Ray of the tests' own, on loopback."""

import gc
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def local_ray(cpus, gpus=0):
    """Gives its address."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Or Ray looks for a route to the internet.
        patch.setenv("RAY_raylet_start_wait_time_s", "120")  # A busy machine needs more than the usual 30.
        patch.setenv("RLLIB_TEST_NO_TF_IMPORT", "1")
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        import ray

        context = ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=100 * 2**20,
            _node_ip_address="127.0.0.1",
        )
        try:
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
            with warnings.catch_warnings(action="ignore", category=ResourceWarning):
                gc.collect()  # Ray leaves files open, which would fail whichever test came next.
