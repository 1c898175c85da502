"""`python -m torch_tpu doctor`, and its acceptance run."""

import re

import pytest
from hosts import HOSTS
from strict_plugin.vocabulary import words_of
from support import ROOT, STRICT, command

from torch_tpu._tools.doctor import checks, forms, runner


def test_doctor_and_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes.txt").write_text("not ours")
    report = command("doctor")
    assert "ok    plugin: cpu, since TORCH_TPU_PLATFORM says so" in report
    assert "ok    training: error" in report
    assert len(list(tmp_path.iterdir())) > 1
    assert ": 0 program(s)" in command("cache", "clear")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    monkeypatch.setenv("TORCH_TPU_PLATFORM", "tpu")
    assert "FAIL  plugin: TORCH_TPU_PLATFORM is tpu, but" in command("doctor", status=1)


def acceptance_run(folder, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    (output := folder / "output").mkdir()
    printed = command("doctor", "--full", cwd=output)
    (report,) = output.iterdir()
    for text in (printed, report.read_text()):
        assert re.findall("^ok    (.*?):", text, re.MULTILINE) == list(checks.FULL)
    return printed


@pytest.mark.full
@pytest.mark.parametrize("platform", ["cpu", STRICT], ids=["cpu", "strict"])
def test_the_acceptance_run(platform, tmp_path, monkeypatch):
    acceptance_run(tmp_path, monkeypatch, {"TORCH_TPU_PLATFORM": platform})


@pytest.mark.full
def test_the_acceptance_run_on_a_host_with_chips(tmp_path, monkeypatch):
    """It also has to try every form that the docs list as unconfirmed."""
    environment = HOSTS["vm"].environment(tmp_path) | {"STRICT_PLUGIN_ROUNDING": 1}
    environment |= {"STRICT_PLUGIN_MEMORY": 1 << 30, "TORCH_TPU_DUMP_DIR": tmp_path / "dumps"}
    printed = acceptance_run(tmp_path, monkeypatch, environment)
    assert "between 4 processes, on the devices [3, 2, 1, 0]" in printed
    assert "and so was tensor 16 of 1/16 each" in printed
    page = (ROOT / "docs" / "first_run.md").read_text().partition("## Unconfirmed forms")[2]
    rows = [line.split("|")[1:] for line in page.partition("\n#")[0].splitlines() if "| " in line][
        1:
    ]
    tried = words_of(path.read_text() for path in (tmp_path / "dumps").iterdir())
    assert {word for row in rows for word in re.findall("`(.*?)`", row[0])} <= tried
    assert {row[1].strip() for row in rows} - set(checks.FULL) == set(forms.FORMS)


def test_a_failing_check_is_named_and_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", str(STRICT))
    monkeypatch.setenv("STRICT_PLUGIN_FAIL", "compile:stablehlo.convolution")
    only = ["--only", "convolutions", "--only", "training"]
    printed = command("doctor", *only, "--output", tmp_path / "report", status=1)
    assert "FAIL  convolutions: aten::convolution could not be compiled" in printed
    assert "ok    training" in printed
    assert "Failed: convolutions, in" in printed
    assert "| Traceback" in (tmp_path / "report").read_text()


@pytest.mark.full
def test_a_check_that_hangs_is_stopped_and_shows_where(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_PLATFORM", str(STRICT))
    monkeypatch.setenv("STRICT_PLUGIN_HOLD", "run")
    monkeypatch.setattr(runner, "CHECK_SECONDS", 20)
    assert not runner.full(tmp_path / "report", ["donation"])
    report = (tmp_path / "report").read_text()
    assert "FAIL  donation: it did not finish in 20 s" in report
    assert "in donation" in report


def test_a_report_that_cannot_be_written_stops_the_run_at_once(tmp_path):
    assert "Choose another file" in command("doctor", "--full", "--output", tmp_path, status=1)
