"""The program of an FSDP2 step, as one process records it for a slice."""

import re

import pytest
from support import script_result

LAYERS, WIDTH = 6, 1024
SOURCE = f"""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch_tpu._estimate import record
    torch.tpu.distributed.init_stand_in(16)
    nn = torch.nn
    with torch.device("meta"):
        layers = [
            nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.Tanh(), nn.Linear({WIDTH}, {WIDTH}))
            for _ in range({LAYERS})
        ]
    layers[1::2] = map(checkpoint_wrapper, layers[1::2])
    model = nn.Sequential(*layers)
    for each in [*layers, model]:
        fully_shard(each, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    x = torch.ones(8, {WIDTH}, device="tpu", requires_grad=True)

    def step():
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    print(json.dumps([launch.text for launch in record(step, "v6e").launches]))
"""


@pytest.fixture(scope="module")
def program():
    (text,) = script_result(SOURCE)
    return text


def ancestry(text):
    """Each top-level line with those that it depends on. A barrier's results need all it ties."""
    behind, lines = {}, []
    for line in text.splitlines():
        made, _, used = line.partition(" = ")
        earlier = frozenset().union(*(behind.get(x, ()) for x in re.findall(r"%\d+", used)))
        behind |= dict.fromkeys(re.findall(r"%\d+", made), earlier | {len(lines)})
        lines.append((line, earlier))
    return lines


def places(lines, pattern):
    return [i for i, (line, _) in enumerate(lines) if re.search(pattern, line)]


def test_large_weights_travel_in_their_own_shapes(program):
    whole, shard = f"tensor<{WIDTH}x{WIDTH}x", f"tensor<{WIDTH // 16}x{WIDTH}x"
    assert program.count(f"({shard}bf16>) -> ({whole}bf16>)") == 2 * 2 * LAYERS
    assert program.count(f"({whole}f32>) -> ({shard}f32>)") == 2 * LAYERS
    # The biases of a layer share one collective, and only a recomputation needs them again.
    assert program.count("stablehlo.all_gather") == 2 * 2 * LAYERS + LAYERS + LAYERS // 2
    assert program.count("stablehlo.reduce_scatter") == 3 * LAYERS
    assert f"tensor<{2 * (WIDTH + 1) * WIDTH}x" not in program


def test_a_gather_may_run_under_the_layer_before_it_and_no_earlier(program):
    lines = ancestry(program)
    gathers = places(lines, rf"all_gather.*{WIDTH}x{WIDTH}x")
    by_layer = [set(gathers[i : i + 2]) for i in range(0, len(gathers), 2)]
    for turn, own in enumerate(by_layer):
        awaited = [any(other & lines[i][1] for i in own) for other in by_layer[:turn]]
        assert awaited == [True] * (turn - 1) + [False] * min(turn, 1), turn


def test_no_product_waits_for_a_scatter_or_for_the_next_layers_gather(program):
    lines = ancestry(program)
    scatters = set(places(lines, "reduce_scatter"))
    gathers = places(lines, rf"all_gather.*{WIDTH}x{WIDTH}x")
    products = [lines[i][1] for i in places(lines, "dot_general")]
    assert not any(earlier & scatters for earlier in products)
    # Each layer has a product that needs its own weights, and none of the next layer's.
    turns = {max(gathers.index(i) for i in earlier & set(gathers)) // 2 for earlier in products}
    assert turns == set(range(2 * LAYERS))


def test_the_backward_pass_leaves_a_layer_only_with_its_weights_gradients(program):
    lines = ancestry(program)
    products = set(places(lines, "dot_general"))
    gradients = sorted(products & set(places(lines, rf"-> \(tensor<{WIDTH}x{WIDTH}x")))
    assert len(gradients) == 2 * LAYERS
    for turn in range(2, len(gradients)):
        assert set(gradients[: turn // 2 * 2]) <= lines[gradients[turn]][1]


def test_a_weight_that_is_sharded_along_a_later_axis_travels_along_it():
    placed = "shard_placement_fn=lambda x: torch.distributed.tensor.Shard(x.dim() - 1), mp_policy="
    (text,) = script_result(SOURCE.replace("mp_policy=", placed))
    whole, shard = f"tensor<{WIDTH}x{WIDTH}x", f"tensor<{WIDTH}x{WIDTH // 16}x"
    assert text.count(f"({shard}bf16>) -> ({whole}bf16>)") == 2 * 2 * LAYERS
    assert text.count(f"({whole}f32>) -> ({shard}f32>)") == 2 * LAYERS
    assert f"tensor<16x{WIDTH}x" not in text


def test_a_large_product_is_summed_in_blocks_that_wait_only_for_their_own_rows():
    (text,) = script_result("""
        from torch_tpu._estimate import record
        torch.tpu.distributed.init_stand_in(2)
        x, weight = torch.ones(2, 2048, 8, device="tpu"), torch.ones(8, 2048, device="tpu")

        def step():
            with torch.tpu.distributed.spmd_safe():
                torch.distributed.all_reduce(y := x @ weight)
            return y

        print(json.dumps([launch.text for launch in record(step, "v6e").launches]))
    """)
    lines = ancestry(text)
    products = places(lines, "dot_general")
    awaited = [lines[i][1] & set(products) for i in places(lines, "stablehlo.all_reduce")]
    assert len(products) == 4
    assert awaited == [{each} for each in products]
