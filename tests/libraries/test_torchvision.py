"""torchvision's own ops, transforms and detectors against the CPU."""

import importlib

import pytest
import torch
from support import DEVICE, assert_like_cpu, assert_matches, count, run_script


@pytest.fixture
def ops():
    return importlib.import_module("torchvision.ops")


def boxes_of(number, size=20):
    """Some reach past the image, and some are smaller than a pixel."""
    corners = size * torch.rand(number, 2) - 2
    return torch.cat([corners, corners + size * torch.rand(number, 2) ** 2], 1)


POOLINGS = [
    ("roi_align", {"sampling_ratio": 2}),
    ("roi_align", {"sampling_ratio": 1, "aligned": True}),
    ("roi_align", {}),
    ("roi_align", {"aligned": True}),
    ("roi_pool", {}),
    ("ps_roi_align", {"sampling_ratio": 2}),
    ("ps_roi_align", {}),
    ("ps_roi_pool", {}),
]


@pytest.mark.parametrize(("name", "options"), POOLINGS)
@pytest.mark.parametrize("regions", [0, 40])
def test_pooling_regions(name, options, regions, ops):
    def program(device):
        images = torch.randn(2, 42, 13, 11).to(device).requires_grad_()
        boxes = [boxes_of(regions).to(device) for _ in images]
        y = getattr(ops, name)(images, boxes, (7, 3), 0.7, **options)
        return y, torch.autograd.grad(y, images, torch.randn(y.shape).to(device))

    assert_like_cpu(program, rtol=1e-5, atol=1e-4)


def test_alignment_reads_nothing_and_follows_autocast(ops):
    images, boxes = torch.randn(1, 4, 9, 9), boxes_of(5, 9)
    with torch.autocast("tpu"):
        y = ops.roi_align(images.to(DEVICE).bfloat16(), [boxes.to(DEVICE)], 2, sampling_ratio=2)
    assert count("host_syncs") == 0
    expected = ops.roi_align(images.bfloat16().float(), [boxes], 2, sampling_ratio=2)
    assert_matches(y, expected.bfloat16())


@pytest.mark.parametrize("number", [0, 1, 128, 700])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.8])
def test_suppression(number, threshold, ops):
    def program(device):
        boxes, scores = boxes_of(number, 100).to(device), torch.randperm(number).float().to(device)
        kinds = torch.randint(3, (number,)).to(device)
        return ops.nms(boxes, scores // 2, threshold), ops.batched_nms(
            boxes, scores, kinds, threshold
        )

    assert_like_cpu(program)


def test_a_chain_of_boxes_each_of_which_overlaps_the_next(ops):
    left = torch.arange(300.0)[:, None]
    boxes = torch.cat([left, 0 * left, left + 1.9, 0 * left + 1], 1).to(DEVICE)
    assert ops.nms(boxes, -boxes[:, 0], 0.2).tolist() == list(range(0, 300, 2))


@pytest.mark.parametrize("spread", [0, 2])
@pytest.mark.parametrize("has_mask", [False, True])
def test_deformable_convolution(spread, has_mask, ops):
    def program(device):
        shapes = (2, 6, 7, 6), (2, 36, 4, 4), (4, 3, 3, 2), (4,), (2, 18, 4, 4)
        x, offset, weight, bias, mask = given = [torch.randn(shape).to(device) for shape in shapes]
        offset *= spread
        given = [each.requires_grad_() for each in given[: 4 + has_mask]]
        y = ops.deform_conv2d(
            x, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask if has_mask else None
        )
        return y, torch.autograd.grad(y, given, torch.randn(y.shape).to(device))

    assert_like_cpu(program, rtol=1e-5, atol=1e-4)


def test_bad_arguments(ops):
    images = torch.zeros(1, 5, 4, 4, device=DEVICE)
    with pytest.raises(RuntimeError, match="multiple of pooling height"):
        ops.ps_roi_pool(images, torch.zeros(1, 5, device=DEVICE), 2)
    with pytest.raises(RuntimeError, match="N scores"):
        ops.nms(torch.zeros(3, 4, device=DEVICE), torch.zeros(2, device=DEVICE), 0.5)
    with pytest.raises(IndexError, match="out of range"):
        ops.roi_align(images, torch.ones(1, 5, device=DEVICE), 2).cpu()


def test_transforms():
    from torchvision.transforms import v2

    def program(device):
        steps = v2.Resize(12), v2.CenterCrop(10), v2.ColorJitter(0.2, 0.2, 0.2, 0.1)
        steps += (
            v2.RandomAffine(10, interpolation=v2.InterpolationMode.BILINEAR),
            v2.GaussianBlur(3),
        )
        return v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)])(
            torch.rand(2, 3, 20, 24).to(device)
        )

    assert_like_cpu(program, rtol=1e-5, atol=1e-4)


def test_the_order_of_the_imports_does_not_matter():
    source = "print(torchvision.ops.nms(torch.eye(4).to('tpu'), torch.ones(4).to('tpu'), 0.5))"
    imports = "torch, torchvision, torch_tpu"
    assert "tpu:0" in run_script(source, imports=imports, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout
