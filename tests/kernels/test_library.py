"""How a kernel gets into a program, and what happens when it cannot."""

import base64
import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ROOT, command, on_strict, program_text, script_result

import torch_tpu
from torch_tpu import _kernels
from torch_tpu._kernels import blocks

#: Runs attention, and prints how it went.
ATTEND = """
    import sys, warnings
    inputs = [torch.randn(1, 1, {tokens}, 64) for _ in range(3)]
    attend = lambda *x: torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True)
    with warnings.catch_warnings(record=True) as caught, torch_tpu.explain() as found:
        warnings.simplefilter("always")
        for scale in (1, 2):
            actual = attend(*(x[:, :, scale:].to("tpu") for x in inputs)).cpu()
            torch.testing.assert_close(actual, attend(*(x[:, :, scale:] for x in inputs)))
    from torch_tpu._kernels import tracer
    print(json.dumps(dict(
        used=found.tables()["kernels"].rows[0]["used"],
        warnings=[str(each.message) for each in caught if "stands in" in str(each.message)],
        imported="jax" in sys.modules,
        traced=bool(tracer._running),
        compiles=torch.tpu.stats()["compiles"],
    )))
"""


def attend(before="", tokens=514, **environment):
    source = f"\n    {before}" + ATTEND.format(tokens=tokens)
    return script_result(source, **{"TORCH_TPU_KERNELS": "interpret", **environment})


def test_a_warm_run_needs_no_jax_and_no_run_imports_it(tmp_path):
    # The user's settings for JAX would change the kernel's types, or fail it.
    settings = {"TORCH_TPU_CACHE_DIR": tmp_path, "JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "none"}
    both = {"used": "yes", "warnings": [], "imported": False}
    assert attend(**settings) == both | {"traced": True, "compiles": 3}  # one is the trial
    assert attend(**settings) == both | {"traced": False, "compiles": 0}


def test_without_jax():
    found = attend("import sys; sys.modules['jax'] = None")
    assert found["used"] == "no: JAX is not installed, which the `tpu` extra brings"
    assert len(found["warnings"]) == 1


def test_the_setting():
    found = attend(TORCH_TPU_KERNELS="off")
    assert (found["used"], found["traced"]) == ("no: TORCH_TPU_KERNELS is off", False)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("(self.before, self.after), 0)", "(self.before, self.after), 1)", "its values differ"),
        pytest.param(
            "self.q = _in_blocks(q,",
            "self.q = _in_blocks(q * 1.25,",
            "its values differ",
            marks=pytest.mark.full,
        ),
        ("import jax\n", "import no_such_library\n", "No module named 'no_such_library'"),
    ],
    ids=["mask", "scale", "import"],
)
def test_a_broken_kernel_is_found_out(tmp_path, right, wrong, reason):
    copy = shutil.copytree(ROOT / "src" / "torch_tpu_kernels", tmp_path / "broken_kernels")
    for file in copy.glob("*.py"):
        text = file.read_text().replace("torch_tpu_kernels", copy.name)
        assert file.name != "splash.py" or right in text
        file.write_text(text.replace(right, wrong) if file.name == "splash.py" else text)
    found = attend(
        f"import sys; sys.path.append({str(tmp_path)!r}); "
        f"from torch_tpu._kernels import tracer; tracer.PACKAGE = {copy.name!r}"
    )
    assert reason in found["used"]
    assert [reason in each for each in found["warnings"]] == [True]


def test_a_chip_that_refuses_mosaic_runs_the_reference():
    found = json.loads(on_strict(ATTEND.format(tokens=514)).stdout)
    assert found["used"].startswith("no: it did not compile: ")
    assert len(found["warnings"]) == 1


def test_blocks_that_a_chip_refuses_give_way_to_smaller_ones():
    # The interpreter's `case` is not in the strict plugin's vocabulary, and `if` is.
    found = on_strict(
        r"""
    import re
    from torch_tpu._kernels import tracer

    def as_if(request, trace=tracer.module_for):
        print(json.loads(request)["blocks"])
        text = re.sub(
            r'(%(\w+)\S* = "stablehlo.)case"\((%\w+)\)',
            r"%zero\2 = stablehlo.constant dense<0> : tensor<i32>\n"
            r"%first\2 = stablehlo.compare EQ, \3, %zero\2"
            r" : (tensor<i32>, tensor<i32>) -> tensor<i1>"
            r'\n\1if"(%first\2)',
            trace(request),
        )
        return text.replace("}) : (tensor<i32>) ->", "}) : (tensor<i1>) ->")

    tracer.module_for = as_if"""
        + ATTEND.format(tokens=602),
        TORCH_TPU_KERNELS="interpret",
        STRICT_PLUGIN_FAIL="compile:384x384x",
    )
    *asked, outcome = map(json.loads, found.stdout.splitlines())
    assert asked[asked.index([384, 384, 384]) + 1] == [256, 256, 256]
    assert outcome["used"] == "yes"


def training(function, *shapes, dtype=torch.bfloat16):
    inputs = [torch.ones(each, device=DEVICE, dtype=dtype, requires_grad=True) for each in shapes]
    return lambda: torch.autograd.grad(function(*inputs).square().sum(), inputs)


def windowed(q, k, v):
    places = torch.arange(q.size(2), device=DEVICE)
    mask = (places[:, None] - places).abs() < 300
    return F.scaled_dot_product_attention(q, k, v, mask & (places > 5), enable_gqa=True)


def experts(x, weights):
    return torch._grouped_mm(x, weights, torch.arange(4, dtype=torch.int32, device=DEVICE))


def causal(*inputs):
    return F.scaled_dot_product_attention(*inputs, is_causal=True)


STEPS = {
    "causal": (causal, *[(2, 2, 8192, 128)] * 3),
    "windowed": (windowed, (1, 4, 3000, 80), *[(1, 2, 3000, 80)] * 2),
    "experts": (experts, (1000, 4400), (4, 4400, 1100)),
}


def verified_bodies(step):
    from jax._src.interpreters import mlir
    from jax._src.lib import tpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.passmanager import PassManager

    for body in re.findall(r"body\\22: \\22([\w+/=]+)", program_text(step)):
        with mlir.make_ir_context() as context:
            context.allow_unregistered_dialects = True
            tpu.register_dialect(context)
            module = ir.Module.parse(base64.b64decode(body))
            PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module.operation)
            assert module.operation.verify()
            yield str(module)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", STEPS)
def test_jaxlib_verifies_the_mosaic(name, dtype):
    bodies = list(verified_bodies(training(*STEPS[name], dtype=dtype)))
    assert len(bodies) >= 2
    for body in bodies:
        assert ("contract_precision<fp32>" in body) == (dtype == torch.float32)


@pytest.mark.parametrize(
    "stored", [torch.float32, torch.bfloat16, torch.int8, torch.float8_e4m3fn], ids=str
)
def test_jaxlib_verifies_the_paged_kernel(stored):
    query = torch.zeros(40, 8, 128, dtype=stored if stored.itemsize > 1 else torch.bfloat16)
    given = [query, torch.zeros(8, 64, 4, 128).to(stored)]
    given += [torch.zeros(shape, dtype=torch.int32) for shape in (3, (3, 4), 4)]
    given, options = [x.to(DEVICE) for x in given], {"sliding_window": 9, "soft_cap": 5.0}
    (body,) = verified_bodies(lambda: torch.tpu.paged_attention(*given, **options))
    assert "ragged_paged_attention_kernel" in body


@pytest.mark.parametrize("name", STEPS)
def test_a_tpus_compiler_takes_the_program(compiler, name):
    assert torch_tpu.estimate(training(*STEPS[name]), "v6e").programs[0].libtpu


def test_six_passes_are_priced(no_libtpu):
    def seconds(precision):
        with torch.tpu.precision(precision):
            return torch_tpu.estimate(
                training(*STEPS["causal"], dtype=torch.float32), "v5e"
            ).seconds

    assert 3 < seconds(torch.tpu.Precision.HIGHEST) / seconds(torch.tpu.Precision.DEFAULT) <= 6


def test_an_exported_program_has_the_reference(mode):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return causal(x, x, x)

    program = torch_tpu.export(Attend(), (torch.ones(1, 1, 512, 64, device=DEVICE),))
    assert "dot_general" in program.stablehlo
    assert "call" not in program.stablehlo


def blocks_for(chip, tokens, after=0):
    arrays = [["bf16", [1, 1, tokens, 128]]] * 3
    request = {"function": "attention", "chip": chip, "operands": arrays, "before": None}
    choices = _kernels.with_blocks(json.dumps(request | {"after": after}))
    return [json.loads(each)["blocks"] for each in choices]


def test_blocks_are_the_published_ones_and_pad_little():
    assert blocks_for("v6e", 8192) == [[2048, 2048, 512], [512, 512, 512], [256, 256, 256]]
    assert blocks_for("v6e", 4096)[0] == [1024, 1024, 512]
    assert blocks_for("v5p", 8192, None)[0] == [2048, 2048, 256]
    assert blocks_for("v6e", 577)[0] == [640, 640, 640]


@pytest.mark.parametrize("text", ["{", '{"side": 512}', '{"block": 100}', "[]"])
def test_a_damaged_tuning_is_named(tmp_path, monkeypatch, text):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path))
    blocks.tuned_file("v6e").write_text(text)
    with pytest.raises(ValueError, match=r"kernel_blocks_v6e\.json.*can be deleted"):
        blocks_for("v6e", 512)


@pytest.mark.full
def test_doctor_times_and_tunes_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path))
    asked = "doctor", "--only", "kernels", "--tune"
    assert "Nothing can be tuned, since only a TPU" in command(*asked, cwd=tmp_path, status=1)
    monkeypatch.setenv("TORCH_TPU_KERNELS", "interpret")
    assert command(*asked, cwd=tmp_path).count("ms by the kernel") == 3
    tuned = json.loads(blocks.tuned_file("v6e").read_text())
    assert blocks_for("v6e", 4096)[0][0] == tuned["causal_block"]
