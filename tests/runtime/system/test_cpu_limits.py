import os
import subprocess
import sys

import pytest

from mmedge import MmedgeError
from mmedge.runtime.system import cpu_limits


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "400000 100000"}, 1),
        ("0::/path/on/the/host", {"cpu.max": "300000 100000"}, 3),
        (
            "5:memory:/a\n4:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "50000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_the_quota_is_the_lowest_of_the_cgroup_and_its_ancestors(
    membership, files, expected, tmp_path
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_limits.read_cpu_quota(tmp_path) == expected


def test_the_variable_overrides_the_quota_and_must_be_a_positive_integer(monkeypatch):
    monkeypatch.setattr(cpu_limits, "_count_available_cores", lambda: 64)
    monkeypatch.setattr(cpu_limits, "read_cpu_quota", lambda: 3)
    for value, expected in (("", 3), ("5", 5)):
        monkeypatch.setenv("MMEDGE_THREADS", value)
        assert cpu_limits.get_cpu_count() == expected
    for value in ("two", "0", "-1", "1.5"):
        monkeypatch.setenv("MMEDGE_THREADS", value)
        with pytest.raises(MmedgeError, match=f"MMEDGE_THREADS is '{value}'"):
            cpu_limits.get_cpu_count()


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
def test_one_thread_is_the_limit_for_the_tokenizer_blas_and_arrow(bundle, parcels):
    script = """
import os, sys, numpy, pyarrow.csv, threadpoolctl, mmedge
model = mmedge.load(sys.argv[1], device="cpu")
# The first read starts Arrow's threads for input and for signals, which compute nothing.
pyarrow.csv.read_csv(sys.argv[2], pyarrow.csv.ReadOptions(use_threads=False))
thread_ids = set(os.listdir("/proc/self/task"))
model.predict(sys.argv[2])
assert len(set(os.listdir("/proc/self/task")) - thread_ids) <= 1
assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {1}
assert pyarrow.cpu_count() == 1
"""
    env = os.environ | {"MMEDGE_THREADS": "1", "OMP_NUM_THREADS": "4", "RAYON_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", script, bundle, parcels], env=env, check=True)
