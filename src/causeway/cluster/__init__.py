"""Many engines on a Ray cluster. Ray does the scheduling, the routing and the retries."""

import importlib.util

from causeway.base.errors import LoadError, install_hint

if not all(map(importlib.util.find_spec, ("ray", "pyarrow", "grpc"))):
    raise LoadError(f"Ray, with Serve and Data, is not installed: {install_hint('ray')}")
