"""A chip is one row of a table, which the core follows too."""

import pytest
import torch
from support import DEVICE, on_strict, script_result

from torch_tpu import _estimate


def two_layers():
    weight = torch.ones(8, 8).to(DEVICE)
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        return (weight @ weight).relu() @ weight


def rounds_activations(chip):
    ((text, *_),), _ = _estimate.record(two_layers, chip)
    return "xbf16>" in text


def test_only_chips_short_of_bandwidth_round_activations():
    assert list(filter(rounds_activations, ["v4", "v5e", "v5p", "v6e", "v7"])) == ["v4", "v5e"]


@pytest.mark.full
@pytest.mark.parametrize(("chip", "rounds"), [("v5e", True), ("v5p", False)])
def test_a_running_chip_is_known_by_its_kind(chip, rounds):
    source = """
        from test_chips import two_layers
        print("xbf16>" in torch.tpu.pending_program(two_layers()))
    """
    assert on_strict(source, STRICT_PLUGIN_CHIP=chip).stdout.strip() == str(rounds)


@pytest.mark.full
def test_a_new_row_is_all_that_a_chip_needs():
    source = """
        from torch_tpu_autoload.chips import CHIPS
        CHIPS["next"] = CHIPS["v6e"]._replace(libtpu_names=("tpu9",), is_short_of_bandwidth=True)
        from test_chips import rounds_activations
        from torch_tpu._runtime import slices
        print(json.dumps([slices.topology_name("next", 8), rounds_activations("next")]))
    """
    assert script_result(source, imports="json") == ["tpu9:2x4", True]
