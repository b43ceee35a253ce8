"""The tier over the real LMCache engine."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest

from atomlike import machine
from atomlike.config import KVOffloadConfig, make_config
from atomlike.errors import ConfigError
from atomlike.kv_transfer.offload.tiers import TierError, lmcache
from atomlike.kv_transfer.offload.tiers.lmcache import LMCacheTier
from atomlike.kv_transfer.offload.tiers.registry import open_tiers
from tests.offload.samples import read_back, samples
from tests.support.network import only_loopback
from tests.support.processes import environment

MIB = 2**-10  # in GiB, which is LMCache's unit
BLOCK = 65_000  # With its header, 16 of these fill a MiB.


def need_lmcache():
    if importlib.util.find_spec("lmcache") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("LMCache is not installed")


@pytest.fixture
def make():
    need_lmcache()
    with only_loopback(), mock.patch.dict(os.environ), contextlib.ExitStack() as stack:

        def make(**settings):
            tier = LMCacheTier(KVOffloadConfig(lmcache={"max_local_cpu_size": MIB} | settings))
            stack.callback(tier.close)
            return tier

        yield make


def on_disk(folder, mib=8):
    return {"local_cpu": False, "local_disk": str(folder), "max_local_disk_size": mib * MIB}


def test_without_lmcache_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "lmcache", None)
    with pytest.raises(ConfigError, match=r"pip install 'atomlike\[lmcache\]'"):
        LMCacheTier.check(KVOffloadConfig(lmcache={}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remote_serde": "cachegen"}, "uses pickle"),
        ({"mp_host": "127.0.0.1"}, "uses pickle"),
        ({"use_layerwise": True}, "use_layerwise is not supported"),
        ({"max_local_cpu": 1}, "did you mean 'max_local_cpu_size'"),
        ({"max_local_cpu_size": "1 GB"}, "cannot read the value of its setting max_local_cpu_size"),
        ({"max_local_cpu_size": 0}, "must be above 0"),
        ({"min_retrieve_tokens": -1}, "refuses its settings.*min_retrieve_tokens"),
        ({"cache_policy": "oldest"}, "Unknown cache policy"),
        ({"local_disk": "unused"}, "needs both"),
        ({"local_cpu": False}, "nowhere to keep"),
        (on_disk("/dev/null/kv"), "/dev/null/kv, cannot be used"),
    ],
)
def test_bad_settings_are_refused(make, settings, message):
    with pytest.raises(ConfigError, match=message):
        make(**settings)


@pytest.mark.slow
@pytest.mark.usefixtures("make")
def test_ranks_that_together_ask_for_more_than_the_hosts_memory_are_refused(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 3 << 20)
    tiers = {"lmcache": {"max_local_cpu_size": 2 * MIB}}
    with pytest.raises(ConfigError, match="which is for each rank, asks for"):
        open_tiers(make_config(model="any", tensor_parallel_size=2, kv_offload_config=tiers))


@pytest.mark.slow
def test_settings_come_from_its_file_then_its_variables_and_then_the_flag(make, tmp_path):
    (file := tmp_path / "lmcache.yaml").write_text(
        f"local_disk: file://{tmp_path}/kv/\nmax_local_disk_size: 1\n"
    )
    os.environ.update(LMCACHE_CONFIG_FILE=str(file), LMCACHE_MAX_LOCAL_CPU_SIZE="3")
    assert make().limit_bytes == 2**30 + 2**20 and (tmp_path / "kv").is_dir()
    os.environ["LMCACHE_MAX_LOCAL_DISK_SIZE"] = "2"
    assert make(local_cpu="false").limit_bytes == 2**31
    os.environ["LMCACHE_REMOTE_SERDE"] = "cachegen"
    with pytest.raises(ConfigError, match="uses pickle"):
        make()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["memory", "disk"])
def test_blocks_of_several_sizes_come_back_and_a_prefix_is_evicted_from_its_end(make, tmp_path, where):
    tier = make(**on_disk(tmp_path, 1) if where == "disk" else {})
    groups = [samples(2, nbytes) for nbytes in (1, 4000, 4001, 150_000)]
    for keys, blocks in groups:
        assert not any(tier.contains(keys)) and not any(read_back(tier, keys, blocks))
        assert tier.put(keys, blocks) == ([True, True], [])
    assert all(all(read_back(tier, *group)) for group in groups)
    assert 300_000 < tier.used_bytes <= tier.limit_bytes == 2**20
    for keys, _ in groups:
        tier.remove(keys[:1])
        assert tier.contains(keys) == [False, True]

    keys, blocks = samples(8, BLOCK)
    for key, block in zip(keys, blocks, strict=True):
        tier.put([key], [block])
    assert all(tier.contains(keys))
    for key, block in zip(*samples(10, BLOCK, b"later"), strict=True):
        assert tier.put([key], [block])[0] == [True]
    kept = read_back(tier, keys, blocks)
    assert kept[0] and not kept[-1] and kept == sorted(kept, reverse=True)
    assert tier.damaged_blocks == 0


@pytest.mark.slow
def test_a_damaged_file_is_a_miss_and_can_be_put_again(make, tmp_path):
    tier, (keys, blocks) = make(**on_disk(tmp_path)), samples(40, BLOCK)  # more than its memory holds
    assert all(tier.put(keys, blocks)[0])
    flipped, cut, swapped, *others = sorted(tmp_path.rglob("*.pt"))
    data = flipped.read_bytes()
    flipped.write_bytes(data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    os.truncate(cut, 5000)
    swapped.write_bytes(data)
    for file in others[:20]:
        file.unlink()
    assert read_back(tier, keys, blocks) == tier.contains(keys)
    assert tier.damaged_blocks == tier.contains(keys).count(False) == 23
    assert all(tier.put(keys, blocks)[0]) and all(read_back(tier, keys, blocks))


@pytest.mark.slow
def test_a_disk_that_cannot_be_written_is_an_error_and_what_it_has_can_be_read(make, tmp_path, monkeypatch):
    tier, (keys, blocks) = make(**on_disk(tmp_path)), samples(40, BLOCK)
    tier.put(keys[:1], blocks[:1])
    (folder,) = tmp_path.iterdir()
    folder.rename(tmp_path / "moved")
    with monkeypatch.context() as patch, pytest.raises(TierError, match="is its disk full"):
        patch.setattr(lmcache, "_WRITES_S", 0.3)
        tier.put(keys[1:3], blocks[1:3])
    (tmp_path / "moved").rename(folder)
    assert read_back(tier, keys[:3], blocks[:3]) == [True, False, False]


@pytest.mark.slow
def test_ranks_that_share_a_disk_keep_their_files_apart_and_leave_none(make, tmp_path):
    first, second, (keys, blocks) = make(**on_disk(tmp_path)), make(**on_disk(tmp_path)), samples(2, BLOCK)
    assert all(first.put(keys, blocks)[0]) and all(second.put(keys, blocks)[0])
    first.close()
    assert all(read_back(second, keys, blocks))
    second.close()
    assert list(tmp_path.iterdir()) == []


_SAVE = """
import sys, threading
from atomlike.config import KVOffloadConfig
from atomlike.kv_transfer.offload.tiers.lmcache import LMCacheTier
from tests.offload.samples import samples

connections = []
watched = "socket.connect", "socket.getaddrinfo"
sys.addaudithook(lambda event, _: event in watched and connections.append(event))
settings = {"max_local_cpu_size": 0.001, "local_cpu": False, "remote_url": sys.argv[1]}
tier = LMCacheTier(KVOffloadConfig(lmcache=settings))
assert all(tier.put(*samples(3, 5000))[0])
tier.close()
for thread in threading.enumerate():
    if "usage" in thread.name:
        thread.join()
print(len(connections))
"""


@pytest.mark.slow
def test_another_process_with_another_hash_seed_shares_its_blocks_and_reports_no_usage(make, tmp_path):
    url = f"fs://localhost:0{tmp_path}/kv"
    # Were a report sent, it would go to a closed port in this namespace.
    asked = {
        "LMCACHE_TRACK_USAGE": "true",
        "LMCACHE_USAGE_TRACK_URL": "http://127.0.0.1:9",
        "DO_NOT_TRACK": "0",
    }
    variables = environment(asked | {"PYTHONHASHSEED": "12345", "HOME": str(tmp_path)})
    saver = subprocess.run([sys.executable, "-c", _SAVE, url], env=variables, capture_output=True, text=True)
    assert (saver.returncode, saver.stdout) == (0, "0\n"), saver.stderr
    assert not (tmp_path / ".config" / "lmcache").exists()  # A report would put this machine's id there.
    assert all(read_back(make(local_cpu=False, remote_url=url), *samples(3, 5000)))
