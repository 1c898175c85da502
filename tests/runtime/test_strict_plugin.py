"""Each rule of the strict plugin catches a client or a program that breaks it."""

import ctypes
import os
import shutil
import struct

import numpy as np
import pytest
from pjrt_api import OPTIONS, Client, Plugin
from support import STRICT

from torch_tpu import _C

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

ROW = np.arange(4, dtype=np.float32)


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """Makes a client of a new copy of the plugin, which has state of its own."""

    def new_client(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        copy = tmp_path / f"{len(list(tmp_path.glob('*.so')))}.so"
        return Client(Plugin(shutil.copyfile(STRICT, copy)))

    return new_client


def program(op, operands, result, attributes="", region="", donated=False):
    """One instruction, in the product's syntax. Types are given as "2x3xf32"."""
    types = [f"tensor<{each}>" for each in operands]
    names = [f"%{i}" for i in range(len(types))]
    arguments = [f"{name}: {each}" for name, each in zip(names, types, strict=True)]
    if donated:
        arguments[0] += " {tf.aliasing_output = 0 : i32}"
    result = f"tensor<{result}>"
    return (
        f"func.func public @main({', '.join(arguments)}) -> ({result}) {{\n"
        f'%r = "stablehlo.{op}"({", ".join(names)}){region} {{{attributes}}} '
        f": ({', '.join(types)}) -> ({result})\n"
        f'"func.return"(%r) : ({result}) -> ()\n}}'
    )


ADD = program("add", ["4xf32"] * 2, "4xf32")
ADD_IN_PLACE = program("add", ["4xf32"] * 2, "4xf32", donated=True)


def precision(name):
    return f"precision_config = [#stablehlo<precision {name}>, #stablehlo<precision {name}>]"


def dot(element, level="DEFAULT", size=4):
    axes = "lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [0]"
    attributes = f"dot_dimension_numbers = #stablehlo.dot<{axes}>, {precision(level)}"
    matrix = f"{size}x{size}x{element}"
    return program("dot_general", [matrix] * 2, matrix, attributes)


def convolution(inputs, outputs, level, groups=1, element="f32", batch=1, order="b, f"):
    sizes = {"b": batch, "f": inputs}
    x = "x".join(str(sizes[axis]) for axis in order.split(", "))
    attributes = (
        f"dimension_numbers = #stablehlo.conv<[{order}, 0]x[o, i, 0]->[b, f, 0]>, "
        f"feature_group_count = {groups} : i64, batch_group_count = 1 : i64, {precision(level)}"
    )
    operands = [f"{x}x5x{element}", f"{outputs}x{inputs // groups}x3x{element}"]
    return program("convolution", operands, f"{batch}x{outputs}x3x{element}", attributes)


def constant(value):
    bits = struct.pack(">d", value).hex()
    return program("constant", [], "f64", f"value = dense<0x{bits}> : tensor<f64>")


def transform(element):
    attributes = "fft_type = #stablehlo<fft_type FFT>, fft_length = array<i64: 4>"
    return program("fft", [f"4xcomplex<{element}>"], f"4xcomplex<{element}>", attributes)


def unpooling(element, leading):
    scalar = f"tensor<{element}>"

    def region(name, op, attributes, result):
        return (
            f"{{\n^bb0(%{name}0: {scalar}, %{name}1: {scalar}):\n"
            f'%{name} = "stablehlo.{op}"(%{name}0, %{name}1) {{{attributes}}} '
            f": ({scalar}, {scalar}) -> ({result})\n"
            f'"stablehlo.return"(%{name}) : ({result}) -> ()\n}}'
        )

    choice = region(
        "a", "compare", "comparison_direction = #stablehlo<comparison_direction GE>", "tensor<i1>"
    )
    window = f"array<i64: {'1, ' * leading}2>"
    return program(
        "select_and_scatter",
        [f"{'3x' * leading}4x{element}", f"{'3x' * leading}2x{element}", element],
        f"{'3x' * leading}4x{element}",
        f"window_dimensions = {window}, window_strides = {window}",
        f" ({choice}, {region('b', 'add', '', scalar)})",
    )


def custom_call(target):
    return program("custom_call", ["3x2xf32", "2xf32"], "3x2xf32", f'call_target_name = "{target}"')


def cast(element):
    return program("convert", ["4xf32"], f"4x{element}")


def counting(element):
    return program("iota", [], f"4x{element}", "iota_dimension = 0 : i64")


def compile_for(text, topology="v5e:2x2", arguments=0, replicas=()):
    return _C.compile_for(str(STRICT), topology, text, arguments, replicas)


@pytest.mark.parametrize(
    ("accepted", "refused", "message"),
    [
        (dot("i32"), dot("i64"), "dot_general of 64-bit integers"),
        (
            convolution(8, 8, "DEFAULT"),
            convolution(8, 8, "DEFAULT", element="i64"),
            "convolution of 64-bit integers",
        ),
        (transform("f32"), transform("f64"), "64-bit FFT"),
        (unpooling("f32", 2), unpooling("f64", 2), "64-bit select_and_scatter"),
        (unpooling("f32", 2), unpooling("f32", 1), "two axes that it does not pool"),
        (convolution(3, 16, "DEFAULT"), convolution(3, 16, "HIGH"), "of 3 channel"),
        (convolution(8, 8, "HIGHEST"), convolution(8, 7, "HIGHEST"), "of 7 channel"),
        (convolution(16, 16, "HIGHEST", 2), convolution(16, 16, "HIGHEST", 16), "of 1 channel"),
        (
            convolution(8, 8, "HIGHEST", batch=3),
            convolution(8, 8, "HIGHEST", batch=3, order="f, b"),
            "of 3 channel",
        ),
        (constant(3e38), constant(1e39), "outside a TPU's range"),
        (constant(-2e-38), constant(-1e-300), "outside a TPU's range"),
        (
            program("sqrt", ["4xf32"], "4xf32"),
            program("cbrt", ["4xf32"], "4xf32"),
            "not been seen to accept stablehlo.cbrt",
        ),
        (cast("f8E4M3FN"), cast("i4"), "not been seen to accept i4"),
        (counting("f32"), counting("f64"), "not been seen to accept stablehlo.iota:f64"),
        (
            custom_call("ProductOfElementaryHouseholderReflectors"),
            custom_call("Eigh"),
            "not been seen to accept @Eigh",
        ),
        (
            "func.func @main(%x: tensor<f32>) -> tensor<f32> {\n"
            "%y = stablehlo.sqrt %x : tensor<f32>\nreturn %y : tensor<f32>\n}",
            "func.func @main(%x: tensor<f32>) -> tensor<f32> {\n"
            "%y = stablehlo.cbrt %x : tensor<f32>\nreturn %y : tensor<f32>\n}",
            "not been seen to accept stablehlo.cbrt",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_a_program_may_hold(accepted, refused, message):
    compile_for(accepted)
    with pytest.raises(RuntimeError, match=message):
        compile_for(refused)


def test_many_arguments_must_be_one_tuple():
    text = program("concatenate", ["1xf32"] * 2001, "2001xf32", "dimension = 0 : i64")
    compile_for(text, arguments=2001)
    with pytest.raises(RuntimeError, match="one tuple"):
        compile_for(text)


def test_a_topology_has_its_own_memory_and_devices():
    large = program("negate", ["3000000000xf32"], "3000000000xf32")
    assert compile_for(large, "v5p:2x2x1")[1] >= 24e9
    with pytest.raises(RuntimeError, match="CompileTimeHbmOom"):
        compile_for(large, "v5e:2x2")
    compile_for(ADD, "tpu7x:2x2x1", replicas=[7, 0])
    with pytest.raises(RuntimeError, match="has no device 7"):
        compile_for(ADD, "v5e:2x2", replicas=[7, 0])
    with pytest.raises(RuntimeError, match="no chip named 'v9'"):
        compile_for(ADD, "v9:2x2")


def test_it_reports_a_chip_with_ids_out_of_order(connect):
    client = connect(STRICT_PLUGIN_CHIP="v6e", TORCH_TPU_CPU_DEVICES=4)
    name = client.call("Client_PlatformName", client=client.handle)
    assert ctypes.string_at(name.platform_name, name.platform_name_size) == b"tpu"
    found = [client.call("Device_GetDescription", device=each) for each in client.devices]
    described = [{"device_description": each.device_description} for each in found]
    assert [client.call("DeviceDescription_Id", **each).id for each in described] == [3, 2, 1, 0]
    kind = client.call("DeviceDescription_Kind", **described[0])
    assert ctypes.string_at(kind.device_kind, kind.device_kind_size) == b"TPU v6 lite"


def test_a_read_with_no_layout_is_not_row_major_and_there_is_no_address(connect):
    client, matrix = connect(), np.arange(6, dtype=np.float32).reshape(2, 3)
    buffer = client.upload(matrix).buffer
    assert client.read(buffer, matrix).flatten().tolist() == [0, 3, 1, 4, 2, 5]
    with pytest.raises(NotImplementedError):
        client.call("Buffer_UnsafePointer", buffer=buffer)


@pytest.mark.parametrize(("late", "first"), [(True, 9), (False, 0)])
def test_a_source_is_read_as_late_as_its_semantics_allow(late, first, connect):
    client, source = connect(STRICT_PLUGIN_HOLD="upload"), ROW.copy()
    buffer = client.upload(source, late).buffer
    source[0] = 9
    assert client.read(buffer, ROW)[0] == first


def test_nothing_is_ready_before_its_event(connect, monkeypatch):
    client, found = connect(STRICT_PLUGIN_HOLD="run"), np.zeros_like(ROW)
    x = client.upload(ROW).buffer
    result, done = client.launch(client.compile(ADD), x, x)
    copied = client.start_reading(result, found)
    client.read(x, ROW)  # the plugin has had its turn
    assert not any(client.call("Event_IsReady", event=each).is_ready for each in (done, copied))
    assert not found.any()
    monkeypatch.delenv("STRICT_PLUGIN_HOLD")
    client.call("Event_Await", event=copied)
    assert found.tolist() == [0, 2, 4, 6]


def test_memory_is_counted_in_tiles_with_programs_and_runs_out(connect):
    client = connect(STRICT_PLUGIN_MEMORY=2_000_000)

    def in_use():
        stats = client.call("Device_MemoryStats", device=client.devices[0])
        assert (stats.bytes_limit_is_set, stats.bytes_limit) == (True, 2_000_000)
        return stats.bytes_in_use

    matrix = client.upload(np.zeros((129, 129), np.float32))
    assert in_use() == 136 * 256 * 4
    client.call("Event_Await", event=matrix.done_with_host_buffer)
    client.call("Buffer_Destroy", buffer=matrix.buffer)
    assert in_use() == 0
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        client.upload(np.zeros(600_000, np.float32))
    x = client.upload(ROW).buffer
    client.launch(client.compile(ADD), x, x)
    assert in_use() > 1_100_000
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        client.launch(client.compile(ADD), x, x)


@pytest.mark.parametrize("step", ["compile", "allocation", "launch", "run"])
def test_a_chosen_call_fails(step, connect, monkeypatch):
    client = connect()
    x, executable = client.upload(ROW).buffer, client.compile(ADD)
    attempt = {
        "compile": lambda: client.compile(ADD),
        "allocation": lambda: client.upload(ROW),
        "launch": lambda: client.launch(executable, x, x),
        "run": lambda: client.read(client.launch(executable, x, x)[0], ROW),
    }[step]
    monkeypatch.setenv("STRICT_PLUGIN_FAIL", f"{step}:2")
    attempt()
    with pytest.raises(RuntimeError, match="as STRICT_PLUGIN_FAIL asks"):
        attempt()
    attempt()
    monkeypatch.setenv("STRICT_PLUGIN_FAIL", f"{step}:stablehlo.multiply")
    attempt()
    monkeypatch.setenv("STRICT_PLUGIN_FAIL", step if step == "allocation" else f"{step}:.add")
    with pytest.raises(RuntimeError, match="as STRICT_PLUGIN_FAIL asks"):
        attempt()


def test_a_donated_buffer_is_gone(connect):
    client = connect()
    executable, x, y = client.compile(ADD_IN_PLACE), *(client.upload(ROW).buffer for _ in "xy")
    with pytest.raises(RuntimeError, match="passed twice"):
        client.launch(executable, x, x)
    assert client.read(client.launch(executable, x, y)[0], ROW).tolist() == [0, 2, 4, 6]
    for use in (lambda: client.read(x, ROW), lambda: client.launch(executable, y, x)):
        with pytest.raises(RuntimeError, match="deleted or donated"):
            use()


def test_arguments_and_options_are_checked(connect):
    client = connect(TORCH_TPU_CPU_DEVICES=2)
    x = client.upload(ROW).buffer
    with pytest.raises(RuntimeError, match="on another device"):
        client.launch(client.compile(ADD), x, x, device=1)
    with pytest.raises(RuntimeError, match="count of replicas"):
        client.compile(ADD, OPTIONS[-2:])
    with pytest.raises(RuntimeError, match="struct_size"):
        client.call("Buffer_IsDeleted", buffer=x, struct_size=8)


def test_an_executable_loads_only_on_its_topology(connect):
    maker, alike, other = (connect(TORCH_TPU_CPU_DEVICES=n) for n in (4, 4, 8))
    found = maker.call("LoadedExecutable_GetExecutable", loaded_executable=maker.compile(ADD))
    saved = maker.call("Executable_Serialize", executable=found.executable)
    given = {
        "serialized_executable": saved.serialized_bytes,
        "serialized_executable_size": saved.serialized_bytes_size,
    }
    alike.call("Executable_DeserializeAndLoad", client=alike.handle, **given)
    with pytest.raises(RuntimeError, match="topology v5e:4, and not for v5e:8"):
        other.call("Executable_DeserializeAndLoad", client=other.handle, **given)


def test_a_chip_has_one_client(connect, tmp_path):
    first = connect(STRICT_PLUGIN_HOST=tmp_path, TPU_VISIBLE_CHIPS="0")
    with pytest.raises(RuntimeError, match="in use by another client"):
        Client(first.plugin)
    with pytest.raises(RuntimeError, match="in use by another process"):
        connect()
    connect(TPU_VISIBLE_CHIPS="1")


@pytest.mark.parametrize(
    ("preset", "message"),
    [
        ({"TPU_PROCESS_ADDRESSES": "local"}, "expected 2 worker addresses, got 1"),
        ({"TPU_PROCESS_PORT": 8471}, "port 8471 is not that of"),
        ({"CLOUD_TPU_TASK_ID": 2}, "no task 2"),
    ],
)
def test_the_settings_of_a_slice_must_agree(preset, message, connect):
    job = {"TPU_PROCESS_BOUNDS": "2,1,1", "TPU_PROCESS_ADDRESSES": "localhost:1,localhost:2"}
    with pytest.raises(RuntimeError, match=message):
        connect(**job | preset)


def test_a_forked_child_is_refused(connect):
    client = connect()
    if (child := os.fork()) == 0:
        try:
            client.upload(ROW)
        except RuntimeError as error:
            os._exit(7 if "after a fork" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def largest_error(client, text, function, *arrays):
    result, _ = client.launch(client.compile(text), *(client.upload(x).buffer for x in arrays))
    exact = function(*(x.astype(np.float64) for x in arrays))
    return np.abs(client.read(result, arrays[0]).T / exact - 1).max()


@pytest.mark.parametrize("rounding", [0, 1])
def test_it_rounds_as_a_chip_may_only_on_request(rounding, connect):
    client = connect(STRICT_PLUGIN_ROUNDING=rounding)
    a, b = np.random.default_rng(0).uniform(1.5, 4, (2, 32, 32)).astype(np.float32)
    matrix = "32x32xf32"
    # Each with the range of its error when rounding is on.
    cases = [
        (dot("f32", "DEFAULT", 32), np.matmul, (a, b), 3e-4, 2**-7),
        (dot("f32", "HIGH", 32), np.matmul, (a, b), 7e-7, 2**-15),
        (dot("f32", "HIGHEST", 32), np.matmul, (a, b), 0, 5e-7),
        (program("divide", [matrix] * 2, matrix), np.divide, (a, b), 7e-7, 1.1e-6),
        (program("exponential", [matrix], matrix), np.exp, (a,), 1e-4, 2e-4),
        (program("log", [matrix], matrix), np.log, (a,), 1e-4, 2e-4),
        (program("power", [matrix] * 2, matrix), np.power, (a, b), 1e-4, 2e-4),
        (program("remainder", [matrix] * 2, matrix), np.fmod, (a * 1e5, b), 1e-3, np.inf),
    ]
    for text, function, arrays, least, most in cases:
        error = largest_error(client, text, function, *arrays)
        assert least <= error <= most if rounding else error <= 5e-7, text
    wide = np.array([np.pi, 1e300, 1e-300])
    found = client.read(client.upload(wide).buffer, wide).tolist()
    pair = float(np.float32(np.pi)) + float(np.float32(np.pi - float(np.float32(np.pi))))
    assert found == ([pair, np.inf, 0] if rounding else wide.tolist())
