"""The environment that keeps Ray from reaching outside. It has to be in place before Ray is imported."""

import secrets
import site
from pathlib import Path

EVERYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, Ray may still report that they are.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:0/",
    # Otherwise it finds its own address by way of a public DNS server. A driver takes the address of its node.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def guard_own_cluster(folder: Path) -> dict[str, str]:
    """For a cluster that is started here, on loopback. `folder` becomes its home."""
    # Without this file, Ray asks the metadata addresses of three clouds where it is.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return EVERYWHERE | {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        # Whoever can call a node can run code on it, and other users of this machine can reach loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
