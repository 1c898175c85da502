"""Projects stock FSDP2 on the models and sizes of MaxText's runs, beside what those measured."""

import argparse
import dataclasses
import functools
import os
from typing import TYPE_CHECKING, Any

from benchmarks import environment
from benchmarks.maxtext.runs import CHIP, RUNS, Run

if TYPE_CHECKING:
    from torch_tpu._estimate import Estimate


@dataclasses.dataclass(frozen=True)
class Job:
    run: Run
    #: How many chips share each sequence, by tensor parallelism.
    tensor_parallel: int = 1
    #: One layer in so many is computed again in the backward pass.
    recompute_every: int = 1
    #: Whether every fourth keeps its attention's output, by selective checkpointing.
    keeps_attention: bool = False
    #: Whether attention and the MLP are computed again apart, from inputs that wait on the host.
    offloads: bool = False


JOBS = {
    "llama-8b-layers": Job(
        dataclasses.replace(
            RUNS["llama-8b"], name="Llama 3.1 8B's layers", vocabulary=256, sequences=1
        ),
        recompute_every=2,
    ),
    "llama-8b": Job(RUNS["llama-8b"], keeps_attention=True),
    "llama-70b": Job(RUNS["llama-70b"], keeps_attention=True, offloads=True),
    "llama-70b-tensor": Job(
        dataclasses.replace(RUNS["llama-70b"], name="Llama 3.1 70B, in pairs", sequences=4),
        tensor_parallel=2,
        keeps_attention=True,
        offloads=True,
    ),
    "mixtral": Job(dataclasses.replace(RUNS["mixtral"], sequences=8)),
}


def in_offloaded_halves(layer: Any, keeps_attention: bool, x: Any, **others: Any) -> Any:
    """Neither half needs its last product again, nor that product's sum over the ranks."""
    from torch.autograd.graph import save_on_cpu
    from torch.utils.checkpoint import checkpoint

    def attend(y: Any) -> Any:
        return layer.self_attn(hidden_states=y, **others)[0]

    again = functools.partial(checkpoint, use_reentrant=False)
    with save_on_cpu():
        if keeps_attention:
            x = x + attend(again(layer.input_layernorm, x))
        else:
            x = x + again(lambda y: attend(layer.input_layernorm(y)), x)
        return x + again(lambda y: layer.mlp(layer.post_attention_layernorm(y)), x)


def sharded_model(job: Job) -> Any:
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import Replicate, Shard, parallel
    from torch.utils.checkpoint import create_selective_checkpoint_contexts

    from benchmarks import real_models

    run = job.run
    shape = (run.chips // job.tensor_parallel, job.tensor_parallel)
    mesh = init_device_mesh("tpu", shape, mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        make = real_models.mixtral if run.experts > 1 else real_models.llama
        model = make(run.layers, run.width, run.vocabulary, run.key_heads)
    policy = MixedPrecisionPolicy(torch.bfloat16)

    def placement(weight: torch.Tensor) -> Shard | None:
        """There are fewer experts than chips."""
        return Shard(1) if len(weight) == run.experts else None

    shard: Any = functools.partial(
        fully_shard, mesh=mesh["data"], mp_policy=policy, shard_placement_fn=placement
    )
    plan: dict[str, Any] = {
        f"{name}_proj": parallel.ColwiseParallel()
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    } | {f"{name}_proj": parallel.RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    # The products that share an input then share the sum of its gradients.
    whole: dict[str, Any] = {"hidden_states": Replicate()}
    plan["self_attn"] = parallel.PrepareModuleInput(
        input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
    )
    plan["mlp"] = parallel.PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Replicate()
    )
    attention = [torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default]
    selective: dict[str, Any] = {
        "context_fn": lambda: create_selective_checkpoint_contexts(attention)
    }
    layers = model.model.layers
    for index, layer in enumerate(layers):
        if job.tensor_parallel > 1:
            parallel.parallelize_module(layer, mesh["tensor"], plan)
        keeps = job.keeps_attention and index % 4 == 1
        if job.offloads:
            layer.forward = functools.partial(in_offloaded_halves, layer, keeps)
        elif index % job.recompute_every == 0:
            layers[index] = checkpoint_wrapper(layer, **selective if keeps else {})
        shard(layers[index])
    shard(model.model.embed_tokens)
    return shard(model).to_empty(device="tpu")


def training_step(job: Job) -> Any:
    import torch

    model = sharded_model(job)
    optimizer = torch.optim.AdamW(model.parameters())
    shape = (job.run.sequences * job.tensor_parallel, job.run.length)
    tokens = torch.randint(job.run.vocabulary, shape).to("tpu")

    def step() -> torch.Tensor:
        logits = model(tokens, use_cache=False).logits
        labels = tokens.roll(-1, 1).flatten()
        loss = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels)
        del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def project(job: Job) -> "Estimate":
    import torch

    import torch_tpu

    torch_tpu.tpu.distributed.init_stand_in(job.run.chips)
    try:
        return torch_tpu.estimate(training_step(job), CHIP, libtpu=False)
    finally:
        torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("--only", action="append", choices=JOBS, help="one of the jobs")
    args = parser.parse_args()
    os.environ.update(environment.VARIABLES)
    print("| Job | Projected | Launches | Not hidden | Sent by a chip | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for job in (JOBS[name] for name in args.only or JOBS):
        found = project(job)
        share = job.run.share_of_peak(job.run.tokens / found.seconds)
        print(
            f"| {job.run.name} | {found.seconds:.2f} s, {share:.1%} | {len(found.programs)} "
            f"| {found.exposed_communication_seconds:.2f} s "
            f"| {found.communication_bytes / 1e9:.1f} GB | {found.peak_bytes / 2**30:.1f} GiB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
