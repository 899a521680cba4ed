"""How much CPU and memory this process may really use, in a container or out of one."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_ULIMITS = {"Max address space": "VmSize", "Max data size": "VmData"}  # and what each one counts


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, and their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level for level in (own, *own.parents))


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores in the affinity mask, capped by any CPU quota.

    Threads beyond the quota would spend it spinning, and be throttled while they hold work.
    """
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = affinity(0) if affinity else range(os.cpu_count() or 1)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / siblings.format(cpu)) or cpu for cpu in cpus})
    for group in _cgroups("cpu", root):
        limit = _read(group / "cpu.max").split() or [
            _read(group / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if limit[0].isdigit():
            cores = min(cores, int(limit[0]) // int(limit[1]))
    return max(1, cores)


def _installed_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    import psutil  # on Windows, where the torch extra is needed and brings it

    return int(psutil.virtual_memory().total)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be taken, counting file cache as free."""
    available = _fields(root / "proc/meminfo").get("MemAvailable")
    free = available * 1024 if available else _installed_memory()
    for group in _cgroups("memory", root):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            usage = _fields(group / "memory.stat")
            free = min(free, int(limit) - usage.get("anon", usage.get("total_rss", 0)))
    status = _fields(root / "proc/self/status")
    for line in _read(root / "proc/self/limits").splitlines():
        for name, field in _ULIMITS.items():
            if line.startswith(name) and (soft := line.removeprefix(name).split()[0]).isdigit():
                free = min(free, int(soft) - status.get(field, 0) * 1024)
    return max(0, free)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"
