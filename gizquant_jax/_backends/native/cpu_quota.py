"""How many CPUs a container may keep busy. XLA sizes its thread pool without asking."""

import math
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest quota of this process's cgroups and their ancestors, in CPUs rounded up."""
    quotas = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own cgroup at the mount's root, whatever its name on the host.
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            match " ".join(_text(mount / folder / file) for file in files).split():
                case [quota, period] if quota.isdigit():  # Otherwise "max" or -1.
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def _text(path: Path) -> str:
    """Empty if the file cannot be read, as on a system without cgroups."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
