"""Every function of another library that stays wrapped, each with its reason.

A wrapper leaves other devices as they were.
"""

import os
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from torch_tpu._patches import (
    accelerate,
    adafactor,
    batching,
    data_parallel,
    defaults,
    distributed,
    fake_guard,
    generation,
    grad_scaler,
    jagged,
    lbfgs,
    lightning,
    offload,
    profiler,
    sharded_tables,
    sparse_optimizers,
    sync_batch_norm,
    tensors,
    torchao,
    torchtitan,
    trainer,
)
from torch_tpu._patches.registry import Patch, apply
from torch_tpu._runtime import imports, process_group

TORCH = [
    Patch(
        "Printing from a copy on the host",
        "Formatting runs about ten ops, each of which would be a compile and a wait. PyTorch makes "
        "that copy itself for its other lazy devices, from a list that is fixed.",
        {"torch._tensor_str:_tensor_str": tensors.print_from_the_host},
    ),
    Patch(
        "Pickling a tpu tensor",
        "pickle and the old format of torch.save reach a storage through its data_ptr().",
        {
            "torch:UntypedStorage._write_file": tensors.write_from_the_host,
            "torch:UntypedStorage._set_from_file": tensors.read_on_the_host,
        },
    ),
    Patch(
        "The check of DLPack exports",
        "A tensor's data_ptr() is not an address that a consumer could read.",
        {
            "torch:Tensor.__dlpack__": tensors.export_only_a_copy,
            "torch.utils.dlpack:to_dlpack": tensors.export_only_a_copy,
            "torch:to_dlpack": tensors.export_only_a_copy,
        },
    ),
    Patch(
        'torch.compile without backend="tpu"',
        "Inductor, the default backend, gives the device named tpu to Google's package. Its hooks "
        "for a device take loops over pointers, after it has broken up the ops that we fuse.",
        {"torch:_TorchCompileInductorWrapper.__call__": defaults.compile_with_our_backend},
    ),
    Patch(
        "bfloat16 as autocast's default on other threads",
        "PyTorch keeps autocast's dtype for each thread, and starts a new one with float16.",
        {"torch:autocast.__init__": defaults.autocast_to_bfloat16},
    ),
    Patch(
        "GradScaler after a failed step",
        "It keeps a step's stage until update(), and has no call that abandons a step.",
        {
            f"torch.amp:GradScaler.{name}": grad_scaler.begin_anew_after_a_failure
            for name in ("unscale_", "step")
        },
        needs=("torch.autograd:_get_sequence_nr",),
    ),
    Patch(
        "Adafactor in the step's program",
        "It reads two norms of each parameter to the host, and each read ends a program.",
        {
            f"torch.optim._adafactor:_{form}_tensor_adafactor": adafactor.update_without_reads
            for form in ("single", "multi")
        },
    ),
    Patch(
        "Adagrad and SparseAdam in the step's program",
        "They coalesce each sparse gradient, which reads its number of rows to the host.",
        {
            "torch.optim.adagrad:adagrad": sparse_optimizers.adagrad_without_reads,
            "torch.optim._functional:sparse_adam": sparse_optimizers.adam_without_reads,
        },
    ),
    Patch(
        "L-BFGS with a few reads for each iteration",
        "It reads two numbers to the host for each vector of its history.",
        {"torch.optim:LBFGS.step": lbfgs.keep_factors_on_the_device},
    ),
    Patch(
        "init_process_group without a backend's name",
        "A group that names no backend takes Gloo for its default, even if it has only ours. One "
        "that names several gets no default, once any outside backend is known.",
        {
            "torch.distributed:ProcessGroup._register_backend": (
                defaults.default_to_a_backend_that_exists
            )
        },
        needs=(
            "torch.distributed:ProcessGroup._device_types",
            "torch.distributed:ProcessGroup._get_backend_name",
            "torch.distributed:ProcessGroup._set_default_backend",
        ),
    ),
    Patch(
        "The device's part of torch.profiler",
        "The profiler has no hook for a device without a tracer.",
        {
            "torch.autograd.profiler:profile._start_trace": profiler.record_while_tracing,
            "torch.autograd.profiler:profile.__exit__": profiler.stop_recording,
            "torch.autograd.profiler:profile.export_chrome_trace": profiler.add_device_track,
            "torch.profiler:profile.export_chrome_trace": profiler.add_plugin_trace,
        },
    ),
    Patch(
        "nn.DataParallel",
        "PyTorch has its three copies only for CUDA.",
        {
            f"torch.nn.parallel.comm:{copy.__name__}": data_parallel.on_tpus(copy)
            for copy in data_parallel.COPIES
        },
        needs=("torch._utils:_get_available_device_type",),
    ),
    Patch(
        "nn.SyncBatchNorm",
        "It has only CUDA's kernels, and reads the ranks' counts to the host in every layer.",
        {"torch.nn.modules._functions:SyncBatchNorm.apply": sync_batch_norm.sum_without_reading},
    ),
    Patch(
        "save_on_cpu inside the step's program",
        "Its hooks make CPU tensors, each of which ends the program and waits for it.",
        {"torch.autograd.graph:save_on_cpu.__init__": offload.save_inside_the_program},
        needs=(
            "torch._C._functorch:is_functorch_wrapped_tensor",
            "torch:_is_functional_tensor",
            "torch:Tensor._is_zerotensor",
        ),
    ),
]
SINCE_TORCH_2_13 = Patch(
    "Summing a chunked linear_cross_entropy in float32",
    "It sums in 16 bits on a device that PyTorch does not list.",
    {"torch.nn:LinearCrossEntropyOptions._adjust": defaults.choose_as_for_the_cpu},
    needs=("torch.utils._pytree:tree_map_only",),
)
#: For a CUDA build of torch.
BEFORE_TORCH_2_13 = Patch(
    "A backward pass after a thread that used fake tensors has ended",
    "The guard that they install for a missing GPU is freed with its thread, and autograd's "
    "threads call every device's guard.",
    {"torch._C:_ensureCUDADeviceGuardSet": fake_guard.install_from_a_lasting_thread},
)
FLEX_ATTENTION = Patch(
    "flex_attention",
    "It refuses every device but those of a fixed list.",
    {"torch.nn.attention.flex_attention:_validate_device": defaults.accept_for_flex_attention},
    needs=("torch_tpu._attention.flex",),  # which registers the device's kernels
)
_NESTED = "torch.nested._internal"
JAGGED_ATTENTION = Patch(
    "Attention on jagged tensors",
    "It chooses between CUDA's kernels and strided nested tensors.",
    {f"{_NESTED}.ops:jagged_scaled_dot_product_attention": jagged.attend_on_the_device},
    needs=(f"{_NESTED}.sdpa:_autocast", f"{_NESTED}.sdpa:_validate_sdpa_input"),
)
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental._context_parallel._attention"
CONTEXT_PARALLEL = Patch(
    "context_parallel",
    "It takes over CUDA's attention ops, from a fixed list.",
    {f"{_CONTEXT_PARALLEL}:_enable_cp_dtensor_dispatcher": distributed.add_our_attention},
    needs=(f"{_CONTEXT_PARALLEL}:custom_ops", f"{_CONTEXT_PARALLEL}:_cp_options"),
)
_PLACEMENTS = "torch.distributed.tensor.placement_types"
SPARSE_SHARDS = Patch(
    "Sparse gradients of tables that are sharded by rows",
    "DTensor takes a rank's shard as a view, and a sparse tensor has none.",
    {f"{_PLACEMENTS}:Shard._replicate_to_shard": sharded_tables.shard_sparse_too},
)
_ASYNC_SAVE = "torch.distributed.checkpoint._async_thread_executor"
ASYNC_SAVE = Patch(
    "checkpoint.async_save on the training's group",
    "Its thread's collectives would mix with the step's, where one backend takes all tensors.",
    {
        f"{_ASYNC_SAVE}:_ThreadBasedAsyncCheckpointExecutor.execute_save": (
            distributed.save_over_another_group
        )
    },
    needs=("torch.distributed:ProcessGroup._get_backend",),
)
_FSDP = "torch.distributed.fsdp._fully_shard"
FSDP_OFFLOAD = Patch(
    "FSDP2's offload inside the step's program",
    "It copies each layer's gradients to CPU tensors, which ends the program and waits for it.",
    {
        f"{_FSDP}._fsdp_param_group:foreach_reduce": offload.read_gradients_later,
        f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback": (
            offload.read_gradients_at_the_end
        ),
    },
)
TRANSFORMERS_FLEX = Patch(
    'attn_implementation="flex_attention" in transformers',
    "It takes FlexAttention to be missing wherever the accelerator is named tpu.",
    {
        f"transformers.{module}:is_torch_flex_attn_available": defaults.know_of_flex_attention
        for module in ("utils", "utils.import_utils")
    },
)
TRANSFORMERS_GROUPS = Patch(
    "Grouped queries under a mask in transformers",
    "It copies the keys and values for each query head, but on the devices of a fixed list.",
    {"transformers.integrations.sdpa_attention:use_gqa_in_sdpa": defaults.keep_heads_grouped},
)
_GENERATION = "transformers.generation"
TOP_P = Patch(
    "Top-p sampling without a sort",
    "It sorts the vocabulary, which is slow on a TPU and takes many seconds to compile.",
    {f"{_GENERATION}.logits_process:TopPLogitsWarper.__call__": generation.top_p_without_sorting},
)
DEFERRED_STOP = Patch(
    "generate without a wait for each token",
    "It reads whether to stop a step late only on the devices of a fixed list, by pinned copies.",
    {
        f"{_GENERATION}.utils:DeferredStopCheck.is_supported": generation.defer_on_the_device,
        f"{_GENERATION}.utils:DeferredStopCheck.__init__": generation.read_a_step_behind,
    },
)
SHARDED_GENERATION = Patch(
    "One launch for each token of a tensor parallel generate",
    "Nothing tells a backend that all ranks run the same loop.",
    {f"{_GENERATION}.utils:GenerationMixin.generate": generation.fuse_collectives},
)
_BATCHING = f"{_GENERATION}.continuous_batching"
_MANAGER = f"{_BATCHING}.continuous_api:ContinuousBatchingManager"
_WARPER = f"{_BATCHING}.cb_logits_processors:ContinuousBatching{{}}LogitsWarper.__call__"
CONTINUOUS_BATCHING = Patch(
    "Paged attention in the continuous batching of transformers",
    "Its block tables, asynchronous mode and sizing of the cache know a fixed list of devices.",
    {
        f"{_MANAGER}.__init__": batching.choose_paged_attention,
        f"{_MANAGER}.switch_to_cb_friendly_attn": batching.keep_paged_attention,
        f"{_MANAGER}._get_batch_processor": batching.switch_again_after_a_stop,
        f"{_MANAGER}._run_probe_and_infer_num_sectors": batching.size_for_the_device,
        f"{_MANAGER}._build_cache_and_batch_processor": batching.run_in_buckets,
        f"{_BATCHING}.continuous_api:hook_cached_tensor_meta": batching.probe_without_attending,
        f"{_BATCHING}.cache:group_layers_by_attn_type": batching.page_sliding_layers_too,
        _WARPER.format("TopK"): generation.each_top_k_without_sorting,
        _WARPER.format("TopP"): generation.each_top_p_without_sorting,
    },
)
_INT4 = "torchao.quantization.quantize_.workflows.int4.int4_tile_packed_to_4d_tensor"
TORCHAO_INT4 = Patch(
    "torchao's int4 weights",
    "It asks for the GPU's compute capability, wherever the weight is.",
    {f"{_INT4}:Int4TilePackedTo4dTensor.from_hp": torchao.pack_without_a_gpu},
)
_QUANT_API = "torchao.quantization.quant_api"
TORCHAO_FLOAT8 = Patch(
    "torchao's float8 activations",
    "It asks for a recent GPU, wherever the weight is.",
    {
        f"{_QUANT_API}:_float8_dynamic_activation_float8_weight_quantize_tensor": (
            torchao.scale_without_a_gpu
        )
    },
    needs=(f"{_QUANT_API}:_check_hardware_support",),
)
TORCHAO_INT8 = Patch(
    "torchao's int8 activations without a read in each layer",
    "It prints each input to see whether it is fake, and multiplies odd sizes on the CPU.",
    {"torchao.kernel.intmm:safe_int_mm": torchao.multiply_without_reading},
)
TORCHTITAN = Patch(
    "TorchTitan's mixtures of experts",
    "It orders their tokens with a Triton kernel.",
    {"torchtitan.models.moe.kernels:fill_indices_wrapper": torchtitan.order_rows_without_triton},
)
SENTENCE_TRANSFORMERS = Patch(
    "The device as the default of sentence-transformers",
    "It chooses from a fixed list, and else takes the CPU.",
    {
        f"sentence_transformers.{module}:get_device_name": defaults.prefer_to_the_cpu
        for module in ("util", "base.model")
    },
)
ACCELERATE = Patch(
    "The check that Accelerate's ranks train one model",
    "It knows no distributed backend for this device, and then takes every rank to be alone.",
    {"accelerate.state:PartialState.__init__": accelerate.refuse_lone_ranks},
    needs=(
        "accelerate.state:PartialState._shared_state",
        "accelerate.state:PartialState._prepare_backend",
    ),
)
#: Applied by `torch_tpu.integrations.accelerate`.
ACCELERATE_JOBS = Patch(
    "Accelerate across the ranks of a job",
    "Its distributed modes, and their devices, are a fixed list.",
    {
        "accelerate.state:PartialState._prepare_backend": accelerate.join_the_job,
        "accelerate.state:PartialState.set_device": accelerate.take_the_ranks_device,
    },
)
#: Applied by `torch_tpu.integrations.transformers`.
TRAINER = Patch(
    "The device's random state in Trainer's checkpoints",
    "It saves that of a fixed list of devices, and a callback's state only on the first rank.",
    {
        "transformers:Trainer._save_rng_state": trainer.save_ours_too,
        "transformers:Trainer._load_rng_state": trainer.load_ours_too,
    },
)
#: Applied by `torch_tpu.integrations.lightning`.
LIGHTNING = Patch(
    "Lightning's batch-size finder",
    "It knows that memory has run out only by CUDA's and the CPU's words.",
    {"lightning.pytorch.tuner.batch_size_scaling:is_oom_error": lightning.know_the_error_by_type},
)


def _once_imported(module: str, name: str, action: Callable[[ModuleType], None]) -> None:
    """`name` shows that the module has run to its end."""
    if hasattr(sys.modules.get(module), name):
        action(sys.modules[module])
    else:
        imports.after_import(module, action)


def _apply_with(module: str, name: str, patch: Patch) -> None:
    _once_imported(module, name, lambda _: apply(patch))


def _add_vision_kernels(_torchvision: ModuleType) -> None:
    from torch_tpu import _vision

    _vision.register()


def install() -> None:
    for patch in TORCH + [SINCE_TORCH_2_13] * (torch.__version__ >= "2.13"):
        apply(patch)
    if torch.version.cuda and torch.__version__ < "2.13":
        apply(BEFORE_TORCH_2_13)
    _apply_with("torch.nn.attention.flex_attention", "flex_attention", FLEX_ATTENTION)
    _apply_with(f"{_NESTED}.ops", "jagged_torch_function", JAGGED_ATTENTION)
    _apply_with(_CONTEXT_PARALLEL, "context_parallel", CONTEXT_PARALLEL)
    _apply_with(_PLACEMENTS, "Shard", SPARSE_SHARDS)
    _once_imported("torch.distributed.tensor._api", "DTensor", sharded_tables.add_sparse_ops)
    process_group.on_group.append(sharded_tables.register)
    _apply_with(_ASYNC_SAVE, "save_wrapper", ASYNC_SAVE)
    _apply_with(f"{_FSDP}._fsdp_state", "FSDPState", FSDP_OFFLOAD)
    _apply_with("transformers.utils", "is_torch_available", TRANSFORMERS_FLEX)
    _apply_with("transformers.integrations.sdpa_attention", "repeat_kv", TRANSFORMERS_GROUPS)
    _apply_with(f"{_GENERATION}.logits_process", "TopPLogitsWarper", TOP_P)
    _apply_with(f"{_GENERATION}.utils", "GenerationMixin", DEFERRED_STOP)
    _apply_with(f"{_GENERATION}.utils", "GenerationMixin", SHARDED_GENERATION)
    _apply_with(f"{_BATCHING}.continuous_api", "ContinuousMixin", CONTINUOUS_BATCHING)
    _once_imported("transformers.modeling_utils", "AttentionInterface", batching.register_attention)
    _apply_with(_INT4, "Int4TilePackedTo4dTensor", TORCHAO_INT4)
    _apply_with(_QUANT_API, "quantize_", TORCHAO_FLOAT8)
    _apply_with("torchao.kernel.intmm", "safe_int_mm", TORCHAO_INT8)
    _apply_with("torchtitan.models.moe.kernels", "fill_indices_wrapper", TORCHTITAN)
    _apply_with("sentence_transformers", "SentenceTransformer", SENTENCE_TRANSFORMERS)
    _once_imported("torchvision.extension", "_has_ops", _add_vision_kernels)
    if os.environ.get("WORLD_SIZE", "1") != "1" and "LOCAL_RANK" in os.environ:
        _apply_with("accelerate.state", "PartialState", ACCELERATE)
