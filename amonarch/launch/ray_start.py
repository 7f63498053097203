"""Connects to Ray for a program that has not. All use of Ray's private names is here.

A cluster that this starts listens on loopback alone, and has no dashboard process. Both rely on
those names, so a warning says if a release of Ray lacks them.
"""

from __future__ import annotations

import importlib
import logging
import os
from types import ModuleType
from unittest import mock

_log = logging.getLogger("amonarch")


def connect(ray: ModuleType, cpus: int) -> None:
    """To the cluster that Ray finds, or else to a new one with at least `cpus`."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        services = importlib.import_module("ray._private.services")
        constants = importlib.import_module("ray._private.ray_constants")
        find_cluster = services.canonicalize_bootstrap_address
        variable = constants.ENABLE_RAY_CLUSTERS_ENV_VAR
        _ = services.start_api_server, constants.ENABLE_RAY_CLUSTER  # replaced below
    except (ImportError, AttributeError):
        _log.warning("amonarch: if this Ray starts a cluster, it may listen beyond loopback")
        ray.init(include_dashboard=False)
        return
    if os.environ.get("RAY_ADDRESS", "") not in ("", "local") or find_cluster(None):
        ray.init()
        return
    # Whoever reaches Ray's ports can run code. Its switch for loopback is read on import.
    with (
        mock.patch.dict(os.environ, {variable: "0"}),
        mock.patch.object(constants, "ENABLE_RAY_CLUSTER", False),
        # With no dashboard this process only reports usage. Even with reporting off, it would
        # ask the clouds' metadata services where it is.
        mock.patch.object(services, "start_api_server", lambda *_, **__: (None, None)),
    ):
        # This cluster cannot grow, so a mesh with more ranks than cores would wait in vain.
        ray.init("local", num_cpus=max(cpus, len(os.sched_getaffinity(0))), include_dashboard=False)
