"""The benchmark's real models: that each peer computes the same, and what is priced.

JAX is loaded in another process, since it starts threads.
"""

import pytest
from support import script_result

from benchmarks import flops, report, workloads
from benchmarks.timing import Timing


@pytest.mark.full
@pytest.mark.parametrize(
    "workload", ["llama_2k", "llama_prefill", "llama_decode", "mixtral", "vit", "dit", "resnet50"]
)
def test_the_jax_peer_computes_what_pytorch_does(workload):
    """Three steps, so that the later ones show the gradients and the cache."""
    script = f"""
    import numpy as np

    from benchmarks import runners, workloads

    def outputs(name):
        case = workloads.build({workload!r}, "float32")
        if {workload!r} == "mixtral":
            # With all 256 tokens, one has two experts within 8e-6, so rounding picks its route.
            case.batches[0] = tuple(x[:, :128].contiguous() for x in case.batches[0])
        runner = runners.load(name)(case)
        return np.stack([runner.to_numpy(runner.step(0)) for _ in range(3)])

    expected, actual = outputs("cpu"), outputs("jax")
    print(np.abs(actual - expected).max() / np.ptp(expected))
    """
    assert script_result(script) < 1e-3


@pytest.mark.parametrize(
    ("method", "shapes", "last"),
    [
        ("attention", [(2, 256, 4, 128), *[(2, 256, 2, 128)] * 2], "True"),
        ("attention", [(1, 128, 2, 72)] * 3, "False"),
        ("grouped_matmul", [(256, 128), (3, 128, 256)], "jax.numpy.array([100, 0, 156])"),
    ],
    ids=["causal with grouped queries", "narrow heads", "uneven groups"],
)
@pytest.mark.full
def test_the_priced_kernels_compute_what_the_timed_forms_do(method, shapes, last):
    script = f"""
    import jax
    import numpy as np

    from benchmarks.runners.jax_kernels import Pallas, Plain

    arrays = [np.random.default_rng(i).normal(size=shape) for i, shape in enumerate({shapes})]

    def results(kernels):
        value, backward = jax.vjp(lambda *xs: kernels.{method}(*xs, {last}), *arrays)
        return [value, *backward(jax.numpy.cos(np.arange(value.size)).reshape(value.shape))]

    pairs = zip(results(Pallas(interpret=True)), results(Plain()), strict=True)
    print(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
    """
    assert script_result(script) < 1e-4


def parameters(workload):
    case = workloads.build(workload, "bfloat16", fill_chip=True)
    return sum(each.numel() for each in case.module.parameters())


@pytest.mark.parametrize(
    ("workload", "published"),
    [("llama_8k", 8_030_261_248), ("mixtral", 46_702_792_704), ("resnet50", 25_557_032)],
)
def test_the_models_have_their_published_sizes(workload, published):
    assert parameters(workload) == published


@pytest.mark.parametrize(
    ("workload", "length", "mlps", "router", "vocab"),
    [("llama_8k", 8192, 1, 0, 128256), ("mixtral", 4096, 2, 8, 32000)],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_needed_flops_leave_out_masked_scores_idle_experts_and_recomputation(
    workload, length, mlps, router, vocab, dtype
):
    layer = 4096 * (2 * 4096 + 2 * 1024 + mlps * 3 * 14336 + router + length)
    expected = 6 * 32768 * (32 * layer + 4096 * vocab)
    assert flops.needed(workloads.build(workload, dtype, fill_chip=True)) == expected


@pytest.mark.full
def test_llama_8b_is_priced_without_its_weights(tmp_path):
    script = f"""
    import json
    import resource
    from dataclasses import asdict
    from pathlib import Path

    from benchmarks import pricing

    folder = Path({str(tmp_path)!r})
    rows = pricing.measure("llama_prefill", "bfloat16", ["tpu", "jax"], ["v6e"], folder)
    print(json.dumps([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, *map(asdict, rows)]))
    """
    host_kib, *rows = script_result(script)
    assert host_kib < 8 * 2**20
    assert len(rows) == 2
    for row in rows:
        assert (row["error"], row["launches"], row["model_unpriced"]) == (None, 1, {})
        assert row["model_peak_bytes"] > 2 * 8e9
        assert 1 <= row["flops_over_needed"] < 1.05
    assert "tpu_custom_call" in (tmp_path / "llama_prefill-bfloat16-jax.mlir").read_text()


def test_a_step_that_reads_a_placeholder_gets_no_price(tmp_path):
    script = f"""
    import json
    from pathlib import Path

    from benchmarks import pricing, workloads

    def forward(self, x):
        large = x.new_ones(4096, 4096)
        return x * self.gain if x.is_meta or (large @ large).sum() > 0 else x

    workloads.TinyOps.forward = forward
    (row,) = pricing.measure("tiny", "float32", ["tpu"], ["v5e"], Path({str(tmp_path)!r}))
    print(json.dumps([row.model_seconds, row.error]))
    """
    seconds, error = script_result(script)
    assert seconds is None
    assert "reads values on the host" in error


def test_the_summary_is_against_each_workloads_fastest_peer():
    ratios = {
        "gpt": {"jax": 0.5, "torchax": 0.25, "cpu": 3.0},
        "mlp": {"jax": 4.0, "torchax": 8.0, "tpu_compiled": 9.0},
        "bert": {"jax": None},
    }
    rows = [
        Timing(workload, "float32", runner, ours_ratio=ratio)
        for workload, peers in ratios.items()
        for runner, ratio in peers.items()
    ]
    assert report.summary(report.TIMINGS, rows) == (
        "Our time over the fastest XLA peer's, in 2 of 3 cases: a geometric mean of 2.00, "
        "and 8.00 at worst (mlp, float32).\n"
    )
