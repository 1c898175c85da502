"""Answers each line of JSON on its input, a request, with one that holds a module or an error."""

import functools
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp

from torch_tpu_kernels import megablox, ragged_paged, splash

_FUNCTIONS: dict[str, Any] = {
    "attention": splash.attention,
    "attention_backward": splash.attention_backward,
    "paged_attention": ragged_paged.paged_attention,
    "by_rows": megablox.by_rows,
    "transposed_by_rows": functools.partial(megablox.by_rows, transposed=True),
    "by_shared_axis": megablox.by_shared_axis,
}
_DTYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32, "i32": jnp.int32, "i8": jnp.int8}
_DTYPES |= {"f8E4M3FN": jnp.float8_e4m3fn, "f8E5M2": jnp.float8_e5m2}


def module_for(request: dict[str, Any]) -> str:
    operands, results = (
        [jax.ShapeDtypeStruct(shape, _DTYPES[dtype]) for dtype, shape in request[side]]
        for side in ("operands", "results")
    )
    function = functools.partial(_FUNCTIONS[request["function"]], {**request, "results": results})
    with jax.default_matmul_precision(request["precision"]):
        traced = jax.jit(function, keep_unused=True).trace(*operands)
        return str(traced.lower(lowering_platforms=("tpu",)).as_text())


def serve() -> None:
    # Otherwise a kernel's body holds the paths of this installation.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            answer = {"module": module_for(json.loads(line))}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve()
