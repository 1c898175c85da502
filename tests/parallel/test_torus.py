"""Meshes that follow the slice's torus."""

import itertools

import pytest
from hosts import HOSTS
from jobs import script, torchrun
from support import finish_script

from torch_tpu._runtime.torus import arranged


def slice_of(shape, host, devices=1):
    """Each rank's chip, if the ranks go host by host."""

    def places(lengths):
        return [x[::-1] for x in itertools.product(*map(range, lengths[::-1]))]

    hosts = places([whole // own for whole, own in zip(shape, host, strict=True)])
    return [
        [a * n + b for a, n, b in zip(outer, host, inner, strict=True)]
        for outer in hosts
        for inner in places(host)
        for _ in range(devices)
    ]


def extents(groups, coords):
    """How many chips the groups reach along each axis."""
    return {
        tuple(
            sorted(len(set(axis)) for axis in zip(*(coords[rank] for rank in group), strict=True))
        )
        for group in groups.tolist()
    }


@pytest.mark.parametrize(
    ("coords", "shape", "inner", "outer"),
    [
        (slice_of((16, 16, 1), (2, 2, 1)), (16, 16), (1, 1, 16), (1, 1, 16)),
        (slice_of((16, 16, 1), (2, 4, 1)), (64, 4), (1, 2, 2), (1, 8, 8)),
        (slice_of((4, 4, 8), (2, 2, 1)), (8, 16), (1, 4, 4), (1, 1, 8)),
        (slice_of((4, 4, 4), (2, 2, 1), devices=2), (16, 8), (1, 1, 4), (1, 4, 4)),
        (slice_of((2, 4, 1), (2, 4, 1)), (1, 8), (1, 2, 4), (1, 1, 1)),
    ],
)
def test_groups_are_whole_rings_or_blocks(coords, shape, inner, outer):
    mesh = arranged(shape, coords)
    assert mesh.flatten().sort().values.tolist() == list(range(len(coords)))
    assert (extents(mesh, coords), extents(mesh.T, coords)) == ({inner}, {outer})
    assert all((mesh.diff(dim=axis) > 0).all() for axis in (0, 1))


@pytest.mark.parametrize(
    "coords", [[[0, 0], [1, 1], [0, 1], [1, 0]], [[0, 0], [0, 1], [1, 1], [2, 1]], [[]] * 4]
)
def test_ranks_in_no_regular_order_have_no_such_mesh(coords):
    assert arranged((2, 2), coords) is None


@pytest.mark.full
def test_a_mesh_on_a_slice(tmp_path):
    source = """
        import pytest
        mesh = torch.tpu.distributed.init_device_mesh((2, 2), mesh_dim_names=("data", "tensor"))
        assert mesh.mesh.tolist() == [[0, 2], [1, 3]]
        x = torch.full([1], dist.get_rank(), device="tpu")
        dist.all_reduce(x, group=mesh["tensor"].get_group())
        assert x.item() == 2 + 2 * mesh.get_local_rank("data")
        with pytest.raises(ValueError, match="4 ranks"):
            torch.tpu.distributed.init_device_mesh((2, 3))
    """
    finish_script(torchrun(4, script(tmp_path, source), **HOSTS["vm"].environment(tmp_path)))
