"""A Ray cluster that neither listens nor reaches beyond loopback."""

import contextlib
import tempfile

import pytest

SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
}
NODE = {
    "node_ip_address": "127.0.0.1",
    "num_cpus": 1,
    "resources": {"TPU": 0},  # Ray would ask a metadata server about any that it found
    "object_store_memory": 80 * 2**20,
    "include_log_monitor": False,
}
NOTICE_DEATHS_SOON = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


@contextlib.contextmanager
def loopback_cluster():
    """A head node and one more, with a core each."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in (SWITCHES | {"RAY_TMPDIR": folder}).items():
            patch.setenv(name, value)
        pytest.importorskip("ray", reason="a cluster needs the ray extra")
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # if Ray was imported earlier
        # Even with no dashboard and no usage reporting, this server asks the clouds' metadata addresses.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **keywords: None)
        cluster = Cluster(enable_token_auth=False)
        try:
            cluster.add_node(
                include_dashboard=False, no_monitor=True, _system_config=NOTICE_DEATHS_SOON, **NODE
            )
            cluster.add_node(**NODE)
            yield cluster
        finally:
            cluster.shutdown()
