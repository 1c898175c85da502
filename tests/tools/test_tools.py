"""The tools that explain a slow or wrong run, and the command line."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, command, count, on_strict, run_script

import torch_tpu
from benchmarks import models

PLANTED = """\
import torch
model, optimizer = torch.nn.Linear(64, {width}).to("tpu"), None
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(6):
    x = torch.randn(8, {length}, 64).to("tpu")
    y = x.tanh()
    y = model(y)
    loss = y.square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    for row in range({rows}):
        x[row, 0, 0].item()
    {last}
"""
SLOW = {
    "width": 129,
    "length": "127 + step",
    "rows": 8,
    "last": "torch.linalg.eig(x.new_ones(384, 384).triu())",
}
CLEAN = {"width": 128, "length": 128, "rows": 0, "last": "loss.item()"}


def here(offset=0):
    return f"test_tools.py:{inspect.currentframe().f_back.f_lineno + offset}"


def test_four_planted_problems_are_found_at_their_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_FALLBACK", "warn")
    name = "<b>train.py"
    (tmp_path / name).write_text(PLANTED.format(**SLOW))
    text = command("explain", name, "--json", "a.json", "--html", "a.html", cwd=tmp_path)
    findings = json.loads((tmp_path / "a.json").read_text())["findings"]
    expected = {"recompile": 6, "tile padding": 7, "host sync": 13, "fallback": 14}
    assert {(x["kind"], x["line"]) for x in findings} >= {
        (kind, f"{name}:{line}") for kind, line in expected.items()
    }
    assert {x["kind"] for x in findings} == set(expected)
    assert [x["seconds"] for x in findings] == sorted(
        (x["seconds"] for x in findings), reverse=True
    )
    assert f"input 0 of {name}:6 went from [8, 127, 64] to [8, 128, 64]" in text
    page = (tmp_path / "a.html").read_text()
    assert "&lt;b&gt;train.py:13" in page
    assert not any(part in page for part in ("<b>", "<script", "http", "src="))


def test_a_clean_script_has_none():
    with torch_tpu.explain() as found:
        exec(
            compile(PLANTED.format(**CLEAN).replace("range(6)", "range(12)"), "clean.py", "exec"),
            {},
        )
    assert found.findings == []
    assert [(x["line"], x["times"]) for x in json.loads(found.json())["syncs"]] == [
        ("clean.py:14", 12)
    ]


def test_a_line_that_keeps_compiling_gets_one_warning_and_its_reason():
    x = torch.rand(3).to(DEVICE)

    def powers():
        with torch_tpu.explain() as found:
            for exponent in range(4, 14):
                (x**exponent).cpu()
        return found

    with pytest.warns(UserWarning, match="this line has compiled") as warned:
        found = powers()
    assert [f"test_tools.py:{each.lineno}" for each in warned] == [here(-5)]
    assert any("aten::pow" in x.what and "from (4) to (5)" in x.what for x in found.findings)


@pytest.mark.full
def test_a_long_compile_says_so():
    source = """
        import threading
        torch.tpu.init()
        threading.Timer(12, os.environ.pop, ["STRICT_PLUGIN_HOLD"]).start()
        torch.ones(4, device="tpu").cpu()
    """
    assert "torch_tpu: compiling" in on_strict(source, STRICT_PLUGIN_HOLD="compile").stderr


def test_the_profiler_has_a_track_for_the_device(tmp_path):
    with torch.profiler.profile() as profile:
        with torch.profiler.record_function("my scope"):
            y = torch.ones(7, 3).to(DEVICE).erf()
        text = torch.tpu.pending_program(y)
        y.cpu()
        torch.tpu.synchronize()
    assert "my scope | aten::erf" in text
    assert (torch.tpu.pending_program(y), count("launches")) == ("", 1)
    kinds = {f"tpu::{kind}" for kind in ("compile", "launch", "transfer", "wait")}
    times = {each.key: each.cpu_time_total for each in profile.key_averages()}
    assert kinds <= set(times)
    assert times["tpu::compile"] == pytest.approx(count("compile_seconds") * 1e6, 0.5)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (device,) = (x["pid"] for x in events if x.get("args") == {"name": "tpu"})
    track = {x["name"]: x for x in events if x["pid"] == device and x["ph"] == "X"}
    assert set(track) == kinds | {"tpu::run"}
    (scope,) = (x for x in events if x["name"].startswith("my "))
    assert scope["ts"] <= track["tpu::transfer"]["ts"] <= scope["ts"] + scope["dur"]
    assert "test_tools" not in torch.tpu.pending_program(y + 1)


def test_a_profile_of_the_cpu_alone_does_not_start_the_plugin():
    run_script(
        """
        for activities in (None, [torch.profiler.ProfilerActivity.CPU]):
            with torch.profiler.profile(activities=activities) as profile:
                torch.ones(3).sum()
            assert "aten::sum" in profile.key_averages().table()
        assert not torch.tpu.is_initialized()
        """
    )


def test_a_profile_has_the_plugins_own_trace(tmp_path):
    """The plugin starts inside the first profile, and the second follows a schedule."""
    on_strict(
        f"""
        from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler
        def launch(times):
            for _ in range(times):
                (torch.ones(3).to("tpu") + 1).cpu()
        os.chdir({str(tmp_path)!r})
        with profile(on_trace_ready=tensorboard_trace_handler("whole", use_gzip=True)):
            launch(2)
        steps = schedule(wait=1, warmup=1, active=3, repeat=1)
        with profile(schedule=steps, on_trace_ready=tensorboard_trace_handler("part")) as running:
            for _ in range(7):
                launch(1)
                running.step()
        cpu = [ProfilerActivity.CPU]
        with profile(activities=cpu, on_trace_ready=tensorboard_trace_handler("cpu")):
            launch(1)
        os.environ["STRICT_PLUGIN_FAIL"] = "profile"
        with pytest.warns(UserWarning, match="profiler failed"), profile() as failed:
            launch(1)
        assert "tpu::launch" in failed.key_averages().table()
        """
    )
    from jax.profiler import ProfileData

    def launches(folder):
        (path,) = (tmp_path / folder).glob("plugins/profile/*/*.xplane.pb")
        (plane,) = ProfileData.from_file(str(path)).planes
        assert plane.name == "/device:TPU:0"
        return sum(len(list(line.events)) for line in plane.lines)

    assert (launches("whole"), launches("part")) == (2, 3)
    assert not (tmp_path / "cpu" / "plugins").exists()


def test_any_name_is_safe_in_a_program():
    with torch.profiler.profile(), torch.profiler.record_function('")\n\\é'):
        y = torch.zeros(5, 3).to(DEVICE).erfc()
        assert "\\22)\\0A\\5C\\C3\\A9 | aten::erfc" in torch.tpu.pending_program(y)
        assert y.sum().item() == 15


def test_optimised_programs_are_dumped_with_their_lines(tmp_path, compiler):
    source = "\n\ntorch.ones(3, device='tpu').cumsum(0).cpu()"
    run_script(source, TORCH_TPU_DUMP_DIR=tmp_path, TORCH_TPU_DUMP_HLO=1, TORCH_TPU_TARGET="v5e")
    for pattern in ("*.mlir", "hlo/*after_optimizations.txt", "tpu_hlo/*after_optimizations.txt"):
        assert any("<string>:4 | aten::cumsum" in x.read_text() for x in tmp_path.glob(pattern))


def test_a_nan_is_caught_where_it_is_made():
    x = torch.tensor([1.0, 0.0]).to(DEVICE).requires_grad_()
    with torch_tpu.check():
        with pytest.raises(torch_tpu.CheckError, match=rf"log.* NaN.*{here(1)}.*float32\[2\]"):
            (x - 1).log().exp()
        loss = (x.sqrt() * 0).sum()
        with pytest.raises(torch_tpu.CheckError, match=f"NaN, in the gradient of .*{here(-1)}"):
            loss.backward()


def test_a_wrong_op_is_caught():
    wrong = torch.library.custom_op(
        "test_tools::wrong", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    wrong.register_kernel("tpu", lambda x: x + 1.01)
    message = f"wrong.* differs from the CPU in 4 of 4 .*2.01, not 2.*{here(2)}"
    with torch_tpu.check(), pytest.raises(torch_tpu.CheckError, match=message):
        wrong(torch.ones(4, device=DEVICE)).sum()


def test_a_sound_model_passes_the_check():
    model, tokens = (
        models.GPT(1, 16, 2, 32, 8, 0.1).to(DEVICE),
        torch.randint(32, (2, 8)).to(DEVICE),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with torch_tpu.check():
        F.cross_entropy(model(tokens).mT, tokens).backward()
        optimizer.step()
    assert count("launches") > 30
