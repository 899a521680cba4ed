"""Two Ray nodes of one CPU each. Prints their address, and runs until its input closes."""

import sys

from ray.cluster_utils import Cluster

cluster = Cluster(enable_token_auth=False)
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
