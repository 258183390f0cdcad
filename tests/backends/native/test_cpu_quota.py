"""Containers' CPU quotas, read from a copy of the files that Linux shows."""

import pytest

from gizquant_jax._backends.native.cpu_quota import cpu_quota


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/pod/a:b", {"pod/cpu.max": "125000 50000", "pod/a:b/cpu.max": "800000 100000"}, 3),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, None),
        ("4:cpu,cpuacct:/docker/1f\n0::/", version_1("cpu", "150000"), 2),
        ("5:cpuset:/\n4:cpu:/job", version_1("cpu", "-1") | version_1("cpu/job", "400000"), 4),
        ("4:cpu:/", version_1("cpu", "-1"), None),
    ],
)
def test_the_tightest_quota_counts(tmp_path, membership, files, wanted):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == wanted


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
