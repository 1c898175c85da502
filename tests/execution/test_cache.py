"""The disk cache saves compiles, and never costs more than one."""

import os
import shutil
import stat

import pytest
from support import STRICT, finish_script, run_script, script_result, start_script

REPORT = "\nprint(json.dumps({**torch.tpu.stats(), 'value': value}))"
SUM = "value = (torch.arange(5).to('tpu') * 2).sum().item()" + REPORT


def compiles(folder, source=SUM, **environment):
    result = script_result(source, TORCH_TPU_CACHE_DIR=folder, **environment)
    assert result["value"] == 20
    return result["compiles"]


def test_the_same_script_again_compiles_nothing(tmp_path):
    source = "from training import train; value = train('gpt', 'momentum', 'tpu', 4)" + REPORT
    first, second = (script_result(source, TORCH_TPU_CACHE_DIR=tmp_path) for _ in range(2))
    assert first["compiles"] > 0
    assert (second["compiles"], second["disk_cache_hits"]) == (0, first["compiles"])
    assert second["value"] == first["value"]


def test_it_is_on_by_default_and_private(tmp_path):
    assert compiles(None, XDG_CACHE_HOME=tmp_path) == 1
    (entry,) = (tmp_path / "torch_tpu").iterdir()
    assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(entry.stat().st_mode) == 0o600


def test_an_empty_setting_turns_it_off(tmp_path):
    assert compiles("", XDG_CACHE_HOME=tmp_path) == 1
    assert not list(tmp_path.iterdir())


def test_a_bad_entry_costs_a_compile(tmp_path):
    compiles(tmp_path / "other", "value = (torch.arange(5).to('tpu') + 2).sum().item()" + REPORT)
    (foreign,) = (tmp_path / "other").iterdir()
    compiles(tmp_path / "cache")
    (entry,) = (tmp_path / "cache").iterdir()
    good = entry.read_bytes()
    flipped = good[:-99] + bytes([good[-99] ^ 1]) + good[-98:]
    for content in (good[: len(good) // 2], flipped, foreign.read_bytes()):
        entry.write_bytes(content)
        assert compiles(tmp_path / "cache") == 1
    entry.chmod(0o666)
    assert compiles(tmp_path / "cache") == 1
    assert compiles(tmp_path / "cache") == 0


def test_an_unwritable_folder_costs_a_compile(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache") == 1


def test_a_rehearsal_does_not_trust_an_entry_from_without_one(tmp_path, strict_compiler):
    compiles(tmp_path)
    assert compiles(tmp_path, TORCH_TPU_TARGET="v5e") == 1


def test_each_topology_has_its_own_entry(tmp_path):
    slices = [{"TORCH_TPU_PLATFORM": STRICT, "TORCH_TPU_CPU_DEVICES": n} for n in (4, 8)]
    assert [compiles(tmp_path, **each) for each in slices * 2] == [1, 1, 0, 0]


def test_an_entry_follows_the_compilers_build_and_not_its_file(tmp_path):
    cache, plugin = tmp_path / "cache", tmp_path / "plugin.so"
    assert compiles(cache, TORCH_TPU_PLATFORM=STRICT) == 1
    shutil.copyfile(STRICT, plugin)
    assert compiles(cache, TORCH_TPU_PLATFORM=plugin) == 0
    before, content = plugin.stat(), bytearray(plugin.read_bytes())
    content[content.index(b"\3\0\0\0GNU\0") + 8] ^= 1  # in its build ID
    plugin.write_bytes(content)
    os.utime(plugin, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiles(cache, TORCH_TPU_PLATFORM=plugin) == 1


MANY = """
value = 20
for n in range(1, 25):
    assert torch.ones(n).to("tpu").sum().item() == n
"""


def test_processes_share_it(tmp_path):
    for process in [start_script(MANY, TORCH_TPU_CACHE_DIR=tmp_path) for _ in range(3)]:
        finish_script(process)
    assert {path.suffix for path in tmp_path.iterdir()} == {".xla"}
    assert compiles(tmp_path, MANY + REPORT) == 0


def test_it_is_bounded_and_removes_only_its_own_files(tmp_path):
    (tmp_path / "notes.xla").write_bytes(bytes(100_000))
    run_script("torch_tpu._C.DISK_CACHE_BYTES = 50_000" + MANY, TORCH_TPU_CACHE_DIR=tmp_path)
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert sizes.pop("notes.xla") == 100_000
    assert 0 < sum(sizes.values()) <= 50_000
    assert len(sizes) < 24


def test_programs_are_unloaded_before_the_process_runs_out_of_mappings():
    assert script_result(
        """
        import mmap, pathlib
        def compiles(n):
            torch.tpu.reset_stats()
            assert torch.ones(n).to("tpu").neg().sum().item() == -n
            return torch.tpu.stats()["compiles"]
        limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        held = [mmap.mmap(-1, 1) for _ in range(limit // 2)]
        print([compiles(n) for n in (2, 2, 3, 2)])
        """
    ) == [1, 0, 1, 1]


@pytest.mark.full
def test_the_memory_cache_is_bounded():
    assert script_result(
        """
        def again(n):
            torch.tpu.reset_stats()
            torch.ones(n).to("tpu").neg().cpu()
            return torch.tpu.stats()["compiles"]
        for n in range(1, 800):
            again(n)
        print([again(799), again(1)])
        """
    ) == [0, 1]
