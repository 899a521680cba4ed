"""A Ray cluster of two one-CPU nodes on this machine."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from huggingface_hub.constants import HF_HOME

from testbed.processes import free_port

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: listen on loopback alone
    "RAY_AUTH_MODE": "disabled",
}


@contextmanager
def local_cluster() -> Iterator[str]:
    """Yields its address. It listens on loopback, and calls nothing beyond it."""
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        # Without this file Ray asks the clouds' metadata servers where it is, reporting on or off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with subprocess.Popen(
            [sys.executable, "-m", "testbed.ray_nodes"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home, "HF_HOME": HF_HOME},
        ) as nodes:
            if not (address := nodes.stdout.readline().strip()):
                raise RuntimeError("Ray did not start")
            yield address


@contextmanager
def ray_serve(address: str) -> Iterator[str]:
    """Yields the URL of a proxy that applications can be run behind."""
    import ray
    from ray import serve

    with ray.init(address, log_to_driver=False):
        port = free_port()
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            serve.shutdown()
