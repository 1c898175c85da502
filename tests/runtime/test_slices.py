"""What libtpu is told in a job, for each kind of slice."""

import pytest

from torch_tpu._runtime.jobs import Job
from torch_tpu._runtime.slices import libtpu_settings, topology_name


def settings(chip, ranks, local_ranks, rank=1, present=None, **given):
    def hosts():
        assert ranks > local_ranks
        return [f"host{each // local_ranks}" for each in range(ranks)]

    job = Job(rank, ranks, rank % local_ranks, local_ranks, hosts)
    return libtpu_settings(given, [chip] * (present or local_ranks), job)


def test_one_host():
    assert settings("v5e", 4, 4, rank=2) == {
        "TPU_VISIBLE_CHIPS": "2",
        "CLOUD_TPU_TASK_ID": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_HOST_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "localhost:8476,localhost:8477,localhost:8478,localhost:8479",
        "TPU_PROCESS_PORT": "8478",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": "--xla_tpu_use_enhanced_launch_barrier=false",
    }


def test_several_hosts():
    found = settings("v4", 8, 4, rank=6)
    assert found["TPU_PROCESS_ADDRESSES"].split(",")[3:5] == ["host0:8479", "host1:8476"]
    names = "TPU_VISIBLE_CHIPS", "CLOUD_TPU_TASK_ID", "TPU_PROCESS_PORT"
    assert [found[name] for name in names] == ["2", "6", "8478"]


@pytest.mark.parametrize(
    ("chip", "ranks", "local_ranks", "bounds"),
    [
        ("v4", 4, 4, "2,2,1"),
        ("v4", 32, 4, "2,4,4"),
        ("v5e", 1, 1, "1,1,1"),
        ("v5e", 8, 8, "2,4,1"),
        ("v5e", 256, 4, "16,16,1"),
        ("v5p", 8, 4, "2,2,2"),
        ("v5p", 128, 4, "4,4,8"),
        ("v6e", 8, 8, "2,4,1"),
        ("v6e", 32, 4, "4,8,1"),
        ("v7", 8, 8, "2,2,1,2"),
        ("v7", 128, 8, "4,4,4,2"),
    ],
)
def test_layouts(chip, ranks, local_ranks, bounds):
    found = settings(chip, ranks, local_ranks, rank=0)
    assert found["TPU_PROCESS_BOUNDS"] == bounds
    assert found["TPU_CHIPS_PER_PROCESS_BOUNDS"] == ("1,1,1,1" if chip == "v7" else "1,1,1")


def test_what_the_user_has_set_stays():
    given = {"TPU_PROCESS_BOUNDS": "2,1,1", "TPU_PROCESS_ADDRESSES": "a:1,b:2"}
    found = settings("v5e", 2, 1, present=4, LIBTPU_INIT_ARGS="--x", **given)
    assert not found.keys() & given.keys()
    assert (found["TPU_HOST_BOUNDS"], found["TPU_PROCESS_PORT"]) == ("2,1,1", "2")
    assert found["LIBTPU_INIT_ARGS"].startswith("--x --xla")
    assert settings("v5p", 256, 4, TPU_TOPOLOGY="4x4x16")["TPU_PROCESS_BOUNDS"] == "4,4,16"


@pytest.mark.parametrize(
    ("chip", "ranks", "local_ranks"), [("v5p", 256, 4), ("v5e", 12, 4), ("v4", 4, 2), ("v3", 4, 4)]
)
def test_a_layout_that_cannot_be_derived_names_the_setting(chip, ranks, local_ranks):
    with pytest.raises(RuntimeError, match="set TPU_PROCESS_BOUNDS"):
        settings(chip, ranks, local_ranks, present=4)


def test_presets_for_one_process_a_host_are_replaced_and_give_the_shape():
    preset = {"TPU_HOST_BOUNDS": "2,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2, 2, 1"}
    preset |= {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_PROCESS_PORT": "8471"}
    preset |= {"CLOUD_TPU_TASK_ID": "1"}
    found, plain = settings("v6e", 8, 4, rank=6, **preset), settings("v6e", 8, 4, rank=6)
    assert found == plain | {"TPU_PROCESS_BOUNDS": "4,2,1", "TPU_HOST_BOUNDS": "4,2,1"}


def test_a_task_number_that_is_left_without_its_addresses_is_replaced():
    assert settings("v5e", 8, 8, rank=3, CLOUD_TPU_TASK_ID="0")["CLOUD_TPU_TASK_ID"] == "3"


def test_each_rank_takes_one_of_the_visible_chips():
    given = {"TPU_VISIBLE_CHIPS": "2, 3", "TPU_PROCESS_BOUNDS": "2,1,1"}
    assert settings("v5e", 2, 2, present=4, **given)["TPU_VISIBLE_CHIPS"] == "3"


@pytest.mark.parametrize("flag", ["--{}=true", "--{}", "--no{}"])
def test_the_users_barrier_stays(flag):
    given = {"LIBTPU_INIT_ARGS": flag.format("xla_tpu_use_enhanced_launch_barrier")}
    assert "LIBTPU_INIT_ARGS" not in settings("v5e", 4, 4, **given)
    assert libtpu_settings(given, ["v5e"], None) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TPU_PROCESS_ADDRESSES", "a:1,b:2,c:3"),
        ("TPU_PROCESS_BOUNDS", "2,1,1"),
        ("TPU_TOPOLOGY", "two by two"),
    ],
)
def test_a_setting_that_fits_neither_ranks_nor_hosts_is_named(name, value):
    with pytest.raises((RuntimeError, ValueError), match=name):
        settings("v5e", 4, 4, **{name: value})


def test_more_ranks_than_devices():
    with pytest.raises(RuntimeError, match="--nproc-per-node 4"):
        settings("v5e", 8, 8, present=4)


def test_slices_to_compile_for():
    asked = [("v5e", 1), ("v6e", 9), ("v5p", 512), ("v7", 16)]
    names = ["v5e:2x2", "v6e:4x4", "v5p:8x8x8", "tpu7x:2x2x2"]
    assert [topology_name(*each) for each in asked] == names
    with pytest.raises(ValueError, match="at most 256"):
        topology_name("v5e", 257)
