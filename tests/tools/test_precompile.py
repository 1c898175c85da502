"""`python -m torch_tpu precompile`, with the strict plugin as the compiler and then as the chip."""

import json
import shutil

import pytest
from hosts import HOSTS
from jobs import script, torchrun
from support import STRICT, command, finish_script, run_script

SCRIPT = """
import json, sys, torch, torch_tpu
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.Linear(8, 9)).to("tpu")
optimizer = torch.optim.AdamW(model.parameters())
for step, length in enumerate([6, 6, 6, 6, 5, 9, 12, 7]):
    tokens = torch.randint(9, (length,)).to("tpu")
    loss = nn.functional.cross_entropy(model(tokens), tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 3 == 0:
        print(loss.item())
with torch.no_grad():
    print(model.eval()(tokens).argmax(1).tolist())
if "--save" in sys.argv:
    torch.save(model.state_dict(), "model.pt")
print(json.dumps(torch.tpu.stats()))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch, strict_compiler):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def on_a_chip(cache, chip, devices=1, source=SCRIPT):
    done = run_script(
        source,
        TORCH_TPU_PLATFORM=STRICT,
        STRICT_PLUGIN_CHIP=chip,
        TORCH_TPU_CPU_DEVICES=devices,
        TORCH_TPU_CACHE_DIR=cache,
        TORCH_TPU_QUICK_COMPILES=1,
    )
    *values, stats = done.stdout.splitlines()
    return values, json.loads(stats)


def test_a_run_from_the_copied_folder_compiles_nothing(folder):
    assert "ran to its end, after 8" in command("precompile", "train.py", "--chip=v6e", cwd=folder)
    copied = shutil.copytree(folder / "cache", folder / "copied")
    values, stats = on_a_chip(copied, "v6e")
    assert stats["compiles"] == stats["background_compiles"] == 0
    assert stats["padded_launches"] > 0

    other_values, stats = on_a_chip(copied, "v5p")
    assert stats["disk_cache_hits"] == 0
    assert other_values[-1] == values[-1]
    assert list(map(float, other_values[:-1])) == pytest.approx(list(map(float, values[:-1])))


def test_bookkeeping_leaves_the_same_programs(folder):
    source = """
import json, torch, torch_tpu
table = torch.nn.Embedding(4096, 64).to("tpu")
for length in [5, 5, 7, 9]:
    tokens = torch.arange(length).to("tpu")
    rows = table(tokens)
    assert (tokens >= 0).all()
    print((rows @ rows.T).sum().item())
print(json.dumps(torch.tpu.stats()))
"""
    (folder / "train.py").write_text(source)
    command("precompile", "train.py", "--chip=v6e", cwd=folder)
    _, stats = on_a_chip(folder / "cache", "v6e", source=source)
    assert (stats["compiles"], stats["host_evaluations"]) == (0, 4)


def test_it_writes_no_checkpoint_and_compiles_nothing_twice(folder):
    arguments = "precompile", "train.py", "--chip=v5e", "--save"
    assert "stopped at its first save" in command(*arguments, cwd=folder)
    assert not (folder / "model.pt").exists()
    assert "Compiled 0 program(s)" in command(*arguments, cwd=folder)
    assert "when 2 steps had needed no" in command(*arguments, "--quiet-steps=2", cwd=folder)


def test_it_needs_a_cache(folder, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", "")
    assert "no cache to fill" in command(
        "precompile", "train.py", "--chip=v5e", cwd=folder, status=1
    )


@pytest.mark.full
def test_entries_are_for_one_size_of_slice(folder):
    assert "for v5e:2x4" in command("precompile", "train.py", "--chip=v5e", "--chips=8", cwd=folder)
    assert on_a_chip(folder / "cache", "v5e", devices=8)[1]["compiles"] == 0
    assert on_a_chip(folder / "cache", "v5e", devices=4)[1]["disk_cache_hits"] == 0


@pytest.mark.full
def test_a_sharded_job_compiles_nothing(folder):
    source = """
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("tpu_dist")
        model = fully_shard(torch.nn.Linear(8, 8).to("tpu"))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(5):
            loss = model(torch.ones(2, 8).to("tpu")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        print("compiled", torch.tpu.stats()["compiles"])
        """
    path = script(folder, source)
    arguments = "precompile", path, "--chip=v5e", "--chips=4"
    assert "each of the ids 0 to 3" in command(*arguments, "--device-ids=0,1,1,3", status=1)
    command(*arguments, "--device-ids=3,2,1,0")
    (folder / "host").mkdir()
    job = torchrun(4, path, **HOSTS["vm"].environment(folder / "host"))
    assert finish_script(job).stdout.count("compiled 0") == 4
