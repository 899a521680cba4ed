import psutil
import pytest

from testbed.cluster import local_cluster


@pytest.fixture(scope="module")  # even when idle, it takes CPU from the other tests
def cluster():
    with local_cluster() as address:
        yield address


@pytest.fixture
def actors(cluster):
    """Finds the cluster's processes by their title. They are all descendants of this one."""

    def find(title):
        found = []
        for process in psutil.Process().children(recursive=True):
            try:
                if title in " ".join(process.cmdline()):
                    found.append(process)
            except psutil.Error:
                pass
        return found

    return find
