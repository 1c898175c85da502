"""An exported module as a JAX primitive, whose lowering calls it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from torch_tpu_exported._trees import unflatten

if TYPE_CHECKING:
    from torch_tpu_exported._format import Archive


def _converted(value: Any, wanted: Any) -> Any:
    """JAX has 32-bit types where the module has 64-bit ones, unless those are enabled."""
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _primitive(archive: "Archive") -> Primitive:
    primitive = Primitive("torch_tpu_exported")
    primitive.multiple_results = True

    def output_types(*_inputs: Any) -> list[Any]:
        narrow = jax.dtypes.canonicalize_dtype
        return [jax.core.ShapedArray(shape, narrow(dtype)) for dtype, shape in archive.outputs]

    def lower(context: Any, *inputs: Any) -> list[Any]:
        module = ir.Module.parse(archive.stablehlo)
        main: Any = ir.SymbolTable(module.operation)["main"]
        signature = main.type
        name = mlir.merge_mlir_modules(
            context.module_context.module,
            "torch_tpu_exported",
            module,
            dst_symtab=context.module_context.symbol_table,
        )
        operands = list(map(_converted, inputs, signature.inputs))
        call = func.CallOp(signature.results, ir.FlatSymbolRefAttr.get(name), operands)
        wanted = (
            ir.RankedTensorType.get(each.shape, mlir.dtype_to_ir_type(each.dtype))
            for each in context.avals_out
        )
        return list(map(_converted, call.results, wanted))

    primitive.def_abstract_eval(output_types)
    primitive.def_impl(jax.jit(primitive.bind))
    mlir.register_lowering(primitive, lower)
    return primitive


def function_of(archive: "Archive") -> Callable[..., Any]:
    primitive = _primitive(archive)
    own_weights = {name: jnp.asarray(x) for name, x in archive.weights.items()}

    def function(*args: Any, weights: Any = None, key: Any = None, **kwargs: Any) -> Any:
        inputs = archive.inputs_of(args, kwargs)
        for index, (array, (dtype, _)) in enumerate(zip(inputs, archive.inputs, strict=True)):
            if jax.dtypes.canonicalize_dtype(array.dtype) != jax.dtypes.canonicalize_dtype(dtype):
                raise TypeError(f"Input {index} was exported as {dtype}, not {array.dtype}")
        inputs += [(weights or own_weights)[name] for name in own_weights]
        if archive.random_words:
            if key is None:
                raise TypeError("The program draws random numbers, and so needs a `key`")
            inputs.append(jax.random.bits(key, (archive.random_words,), np.uint32))
        return unflatten(archive.output_tree, iter(primitive.bind(*inputs)))

    vars(function)["weights"] = own_weights
    return function
