import pytest

from tests.support import ROOT, python


@pytest.mark.slow
def test_a_short_soak(tiny_folder):
    sizes = ["--requests", 600, "--kv-cache-memory", "160KiB", "--no-crowds"]
    result = python("-m", "benchmarks.soak", "--model", tiny_folder, *sizes, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
