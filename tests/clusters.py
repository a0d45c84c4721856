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
