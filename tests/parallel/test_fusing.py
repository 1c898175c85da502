"""Steps that become one program with no annotation, on each axis of a mesh."""

import pytest
from hosts import HOSTS
from jobs import run_checks, script, torchrun
from ranks import axes, fusing, mishaps
from support import finish_script

full = pytest.mark.full
QUICK = [
    "one-rank-logs-a-running-mean",
    "a-rank-waits-elsewhere-for-one-that-reads",
    "a-bad-label-on-one-rank-stops-the-step-on-all",
    "a-bad-index-beside-a-collective-leaves-a-cache-alone",
    "weights-are-large",
    "shards-are-offloaded",
    "batch-norms-are-synchronized",
    "mishaps-2",
]


def test_ranks_that_differ(tmp_path):
    run_checks("device", 2, QUICK, tmp_path)


def test_a_mesh_of_two_groups(tmp_path):
    names = ["mesh-default", "split-attention", "weights-are-sharded-along-their-last-axis"]
    run_checks("device", 4, names, tmp_path)


@full
@pytest.mark.parametrize("transport", ["device", "slice"])
def test_every_kind_of_step(transport, tmp_path):
    run_checks(transport, 4, fusing.CHECKS, tmp_path)


@full
@pytest.mark.parametrize("transport", ["device", "host", "slice"])
@pytest.mark.parametrize("axis", axes.CHECKS)
def test_fsdp_with_another_axis(axis, transport, tmp_path):
    run_checks(transport, 4, [axis], tmp_path)


@full
@pytest.mark.parametrize(("transport", "first"), [("device", 0), ("device", 12), ("slice", 24)])
def test_ranks_read_log_save_skip_and_raise_at_random(transport, first, tmp_path):
    run_checks(transport, 4, list(mishaps.CHECKS)[first : first + 12], tmp_path)


@full
def test_options_for_overlap_that_libtpu_refuses_are_left_out(tmp_path):
    source = """
        dist.init_process_group("tpu_dist")
        dist.all_reduce(x := torch.ones(2, device="tpu"))
        assert x.tolist() == [4, 4]
    """
    name = "xla_enable_async_all_gather"
    for flags, is_given in [("", True), (f"--{name}=false", False)]:
        (folder := tmp_path / str(is_given)).mkdir()
        environment = HOSTS["vm"].environment(folder) | {"STRICT_PLUGIN_FAIL": f"option:{name}"}
        job = torchrun(4, script(folder, source), LIBTPU_INIT_ARGS=flags, **environment)
        assert ("libtpu refused the options" in finish_script(job).stderr) == is_given
