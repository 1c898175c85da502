"""The model of the chip, which prices StableHLO with no TPU compiler."""

import pytest
import torch
from support import DEVICE, script_result
from torch.utils.checkpoint import checkpoint_sequential

from torch_tpu._chip_model import project
from torch_tpu._estimate import record
from torch_tpu_autoload.chips import CHIPS

MIB = 2**20
SQUARE = "tensor<1024x1024xf32>"  # 4 MiB


def projected(step, chip="v5e"):
    ((text, *_),) = record(step, chip)[0]
    return project(text, chip)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype).to(DEVICE)


def module(body, arguments=f"%x: {SQUARE}", result=SQUARE):
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %y : {result}\n}}"


@pytest.mark.parametrize("chip", CHIPS)
def test_nothing_beats_the_published_rates(chip):
    weights, vector = empty(4096, 4096), empty(1, 4096)
    square = projected(lambda: weights @ weights, chip)
    assert square.flops == 2 * 4096**3
    assert square.seconds >= square.flops / CHIPS[chip].bfloat16_flops
    floor = weights.nbytes / CHIPS[chip].bytes_a_second
    assert projected(lambda: vector @ weights.T, chip).seconds >= floor
    assert projected(lambda: weights.T.contiguous() + 1, chip).seconds >= 2 * floor


@pytest.mark.parametrize("chip", CHIPS)
def test_int8_weights_are_faster(chip):
    wide, narrow = empty(4096, 4096), empty(4096, 4096, dtype=torch.int8)
    vector, scale = empty(1, 4096), empty(4096)
    quantized = projected(lambda: vector @ narrow.bfloat16().T * scale, chip)
    assert quantized.bytes_accessed == pytest.approx(narrow.nbytes, rel=0.01)
    assert quantized.seconds < projected(lambda: vector @ wide.T, chip).seconds


@pytest.mark.parametrize(("precision", "passes"), [("DEFAULT", 1), ("HIGH", 3), ("HIGHEST", 6)])
def test_float32_products_take_their_passes(precision, passes):
    x = empty(512, 512, dtype=torch.float32)
    with torch.tpu.precision(getattr(torch.tpu.Precision, precision)):
        projection = projected(lambda: x @ x)
    assert sum(each.work.issued_flops for each in projection.passes) == passes * 2 * 512**3


@pytest.mark.parametrize(("chip", "side"), [("v5e", 128), ("v6e", 256)])
def test_a_narrow_product_fills_whole_tiles(chip, side):
    left, right = empty(1024, 64), empty(64, 1024)
    (only,) = projected(lambda: left @ right, chip).passes
    assert only.work.issued_flops == 2 * 1024 * side * 1024


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 4)])
def test_a_convolution_counts_its_products(stride, groups):
    images, filters = empty(8, 64, 32, 32), empty(128, 64 // groups, 3, 3)
    projection = projected(lambda: torch.conv2d(images, filters, None, stride, 1, 1, groups))
    assert projection.flops == 2 * 8 * (32 // stride) ** 2 * filters.numel()


def test_images_with_their_channels_first_are_copied_for_a_convolution():
    def copies(layout):
        images = "tensor<8x32x32x32xbf16>"
        body = f"""%y = stablehlo.convolution(%x, %w) dim_numbers = {layout}x[0, 1, i, o]->{layout},
          window = {{}} {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}
          : ({images}, tensor<1x1x32x32xbf16>) -> {images}"""
        text = module(body, f"%x: {images}, %w: tensor<1x1x32x32xbf16>", images)
        return sum("layout" in each.work.kind for each in project(text, "v6e").passes)

    assert (copies("[b, f, 0, 1]"), copies("[b, 0, 1, f]")) == (2, 0)


def test_elementwise_work_joins_a_product():
    x, weights, bias = empty(1024, 1024), empty(1024, 1024), empty(1024)
    projection = projected(lambda: torch.relu(x.tanh() @ weights + bias))
    assert projection.bytes_accessed == pytest.approx(6 * MIB, rel=0.01)


def test_updates_of_the_same_arrays_share_one_pass():
    weights, momentum, gradient = (empty(1024, 1024, dtype=torch.float32) for _ in range(3))
    projection = projected(lambda: weights.sub_(momentum.mul_(0.9).add_(gradient), alpha=0.1))
    assert projection.bytes_accessed == pytest.approx(5 * 4 * MIB, rel=0.01)
    assert projection.peak_bytes == pytest.approx(3 * 4 * MIB, rel=0.01)


def test_a_slice_costs_only_itself():
    cache, row = empty(64, 256, 256), empty(256, 256)

    def step():
        cache[3] = row

    assert projected(lambda: cache[5] * 2).bytes_accessed == pytest.approx(2 * row.nbytes, rel=0.02)
    assert projected(step).bytes_accessed == pytest.approx(2 * row.nbytes, rel=0.02)


def test_gathers_scatters_and_sorts_are_priced():
    table, rows = empty(1024, 256, dtype=torch.float32), torch.zeros(4096).long().to(DEVICE)
    updates = empty(4096, 256, dtype=torch.float32)
    steps = {
        "gather": lambda: table[rows],
        "scatter": lambda: table.index_add(0, rows, updates),
        "sort": updates.sort,
    }
    for opcode, step in steps.items():
        projection = projected(step)
        # A scatter's operand is copied first.
        *_, work = (each.work for each in projection.passes if each.op.opcode == opcode)
        assert work.vector_ops + work.serial_cycles > 0
        assert work.bytes >= 2 * updates.nbytes
        assert projection.unpriced == {}


def test_a_result_takes_the_memory_of_a_donated_argument():
    body = f"%y = stablehlo.negate %x : {SQUARE}"
    assert project(module(body), "v5e").peak_bytes == 8 * MIB
    for mark in ("tf.aliasing_output = 0 : i32", "jax.buffer_donor = true"):
        assert project(module(body, f"%x: {SQUARE} {{{mark}}}"), "v5e").peak_bytes == 4 * MIB


def test_memory_is_padded_to_tiles():
    odd = "tensor<129x129xf32>"
    projection = project(module(f"%y = stablehlo.negate %x : {odd}", f"%x: {odd}", odd), "v5e")
    assert projection.peak_bytes == 2 * 136 * 256 * 4


def loop(limit):
    return module(
        f"""%zero = stablehlo.constant dense<0> : tensor<i32>
        %n, %y = stablehlo.while(%i = %zero, %v = %x) : tensor<i32>, {SQUARE}
        cond {{
          %ten = stablehlo.constant dense<10> : tensor<i32>
          %more = stablehlo.compare LT, %i, {limit} : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %more : tensor<i1>
        }} do {{
          %two = stablehlo.constant dense<2> : tensor<i32>
          %j = stablehlo.add %i, %two : tensor<i32>
          %w = stablehlo.dot %v, %v : ({SQUARE}, {SQUARE}) -> {SQUARE}
          stablehlo.return %j, %w : tensor<i32>, {SQUARE}
        }}""",
        f"%x: {SQUARE}, %limit: tensor<i32>",
    )


def test_a_loop_is_counted_for_each_trip():
    known, unknown = project(loop("%ten"), "v5e"), project(loop("%limit"), "v5e")
    assert (known.flops, known.unpriced) == (5 * 2 * 1024**3, {})
    assert (unknown.flops, unknown.unpriced) == (2 * 1024**3, {"while": 1})


@pytest.mark.parametrize("target", ["tpu_custom_call", "other"])
def test_an_unknown_kernel_is_reported(target):
    body = f"%y = stablehlo.custom_call @{target}(%x) : ({SQUARE}) -> {SQUARE}"
    projection = project(module(body), "v5e")
    assert (projection.unpriced, projection.bytes_accessed) == ({target: 1}, 8 * MIB)


@pytest.mark.parametrize(
    ("op", "operands", "results", "passes"),
    [("inference", "xffff", "x", 2), ("training", "xff", "xff", 3), ("grad", "xfffx", "xff", 5)],
)
def test_a_batch_norm_fuses_as_its_arithmetic_would(op, operands, results, passes):
    """It reads once for any sums over the batch, and again for its result, which joins the tanh."""
    types = {"x": "tensor<4096x256x128xbf16>", "f": "tensor<256xbf16>"}
    names = [f"%a{place}" for place in range(len(operands))]
    taken, given = ([types[each] for each in kinds] for kinds in (operands, results))
    body = f"""%r:{len(results)} = "stablehlo.batch_norm_{op}"({", ".join(names)})
        {{epsilon = 1.0e-5 : f32, feature_index = 1}} : ({", ".join(taken)}) -> ({", ".join(given)})
    %y = stablehlo.tanh %r#0 : {types["x"]}"""
    arguments = ", ".join(f"{name}: {type}" for name, type in zip(names, taken, strict=True))
    found = project(module(body, arguments, types["x"]), "v5e")
    assert found.bytes_accessed == pytest.approx(passes * 256 * MIB, rel=0.001)
    assert found.unpriced == {}


def test_a_sharded_program_says_that_it_is_priced_whole():
    plain = module(f"%y = stablehlo.tanh %x : {SQUARE}")
    body = f"""%t = stablehlo.tanh %x : {SQUARE}
    %y = stablehlo.custom_call @Sharding(%t) {{mhlo.sharding = "{{devices=[4,1]<=[4]}}"}}
        : ({SQUARE}) -> {SQUARE}"""
    text = f"module attributes {{mhlo.num_partitions = 4 : i32}} {{ {module(body)} }}"
    sharded = project(text, "v5e")
    assert (sharded.seconds, sharded.unpriced) == (
        project(plain, "v5e").seconds,
        {"partitioning": 1},
    )


def test_bad_input_is_refused():
    dynamic = "tensor<?x8xf32>"
    with pytest.raises(ValueError, match="dynamic shapes"):
        project(module(f"%y = stablehlo.tanh %x : {dynamic}", f"%x: {dynamic}", dynamic), "v5e")
    with pytest.raises(ValueError, match="XLA cannot read this program"):
        project("not a program", "v5e")
    with pytest.raises(ValueError, match="chip must be one of"):
        project(module(f"%y = stablehlo.negate %x : {SQUARE}"), "v9")


def test_a_residual_stream_is_not_computed_again_from_its_start():
    def bytes_accessed(layers):
        terms = [empty(1024, 1024) for _ in range(layers)]

        def step():
            x, results = terms[0], []
            for term in terms:
                x = x * 0.5 + term
                results.append(x @ term)
            return results

        return projected(step).bytes_accessed

    assert bytes_accessed(80) < 4.2 * bytes_accessed(20)


def test_checkpointing_saves_memory():
    layers = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(16))).to(DEVICE)
    optimizer, rows = torch.optim.AdamW(layers.parameters()), empty(2**15, 128, dtype=torch.float32)

    def step():
        checkpoint_sequential(layers, 4, rows, use_reentrant=False).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert 4 * rows.nbytes < projected(step).peak_bytes < 12 * rows.nbytes


def test_a_kernel_within_a_checkpoint_is_priced():
    script = """
    import json

    import jax

    from torch_tpu._chip_model import project
    from benchmarks.runners.jax_kernels import Pallas

    layer = jax.checkpoint(lambda x: Pallas().attention(x, x, x, True))
    step = jax.jit(jax.grad(lambda x: layer(layer(x)).sum()))
    traced = step.trace(jax.ShapeDtypeStruct((1, 2048, 2, 128), "bfloat16"))
    projection = project(traced.lower(lowering_platforms=("tpu",)).as_text(), "v6e")
    print(json.dumps([projection.flops, projection.unpriced]))
    """
    # Three blocks of two heads. The forward kernel has two products and the gradient's has five.
    product = 3 * 2 * (2 * 1024 * 1024 * 128)
    output_times_gradient = 2 * (2 * 2048 * 128)
    assert script_result(script) == [
        3 * 2 * product + 2 * (5 * product + output_times_gradient),
        {},
    ]


def test_known_kernels_are_priced_from_their_masks():
    script = """
    import json

    from benchmarks.calibration.programs import stablehlo
    from benchmarks.calibration.timings import Timing
    from torch_tpu._chip_model import project

    def flops(op, shapes, causal, **blocks):
        timing = Timing("v6e", op, "kernel", shapes, causal, 0, None, blocks)
        projection = project(stablehlo(timing), "v6e")
        return projection.flops, projection.unpriced

    shapes = [(2, 1024, 4, 128)] * 3
    result = [flops("attention", shapes, causal, block_q=256, block_kv=256) for causal in (0, 1)]
    result += [flops("grouped_matmul", [(512, 256), (4, 256, 128)], 0, m=128, k=128, n=128)]
    print(json.dumps(result))
    """
    block = 2 * 4 * 2 * (2 * 256 * 256 * 128)
    assert script_result(script) == [[16 * block, {}], [10 * block, {}], [2 * 512 * 256 * 128, {}]]


def test_jaxs_kernel_masks_every_block_that_it_visits_and_tokamaxs_only_some():
    script = """
    import jax
    from jax.experimental.pallas.ops.tpu import splash_attention as splash
    from jax.experimental.xla_metadata import set_xla_metadata
    from torch_tpu._chip_model import project

    def ops_a_block(mask, *ids, **metadata):
        kernel = splash.make_splash_mha_single_device(splash.MultiHeadMask([mask((256, 256))]))
        x = jax.ShapeDtypeStruct((1, 256, 128), "bfloat16")
        with set_xla_metadata(**metadata):
            traced = jax.jit(kernel).trace(x, x, x, *ids)
        passes = project(traced.lower(lowering_platforms=("tpu",)).as_text(), "v6e").passes
        return sum(x.work.vector_ops for x in passes if x.work.kind == "attention kernels") / 16

    ids = splash.SegmentIds(*[jax.ShapeDtypeStruct((256,), "int32")] * 2)
    causal = splash.CausalMask
    found = ops_a_block(splash.FullMask), ops_a_block(causal), ops_a_block(causal, ids)
    print(json.dumps([*found, ops_a_block(causal, as_tokamax=True)]))
    """
    assert script_result(script) == [4 * 6, 3 * 10, 3 * 12, 3 * 6 + 2 * 4]


def test_paged_attention_reads_each_page_once():
    script = """
    from benchmarks.calibration.programs import stablehlo
    from benchmarks.calibration.timings import load
    from torch_tpu._chip_model import project

    kernels = [each for each in load() if "paged_kernel" in each.op]
    found = [project(stablehlo(each), "v6e") for each in kernels]
    print(json.dumps([[each.bytes_accessed for each in found], [x.unpriced for x in found]]))
    """
    accessed, unpriced = script_result(script)
    # 64 sequences of 256 pages, each with 16 keys and values for 8 heads.
    cache = 64 * 256 * 16 * 8 * 128 * 2 * 2
    assert [cache <= each < 1.2 * cache for each in accessed] == [True, True]
    assert unpriced == [{}, {}]


def test_a_workload_is_not_charged_for_the_memory_of_the_one_before(tmp_path):
    script = f"""
    import gc
    import json
    from pathlib import Path

    from benchmarks import pricing

    def peak():
        (price,) = pricing.measure("mlp", "float32", ["tpu"], ["v5e"], Path({str(tmp_path)!r}))
        return price.model_peak_bytes

    gc.disable()
    print(json.dumps([peak(), peak()]))
    """
    first, second = script_result(script)
    assert first == second > 32768 * 784 * 4
