"""Calls a plugin's C API directly, to break the rules that the product keeps."""

import ctypes
import re
from pathlib import Path

import numpy as np

from torch_tpu._runtime import plugins

(_PACKAGE,) = (x for x in plugins._package_folders("xla_plugins") if (x / "xla_cpu_pjrt").is_dir())
_HEADER = re.sub("//.*", "", Path(_PACKAGE, "xla_cpu_pjrt/include/pjrt_c_api.h").read_text())
_FUNCTIONS = re.findall(r"_PJRT_API_STRUCT_FIELD\(PJRT_(\w+)\);", _HEADER)
_WORDS_BEFORE_FUNCTIONS = 5
_NARROW = {"bool": ctypes.c_bool} | dict.fromkeys(
    ["int", "PJRT_Buffer_Type", "PJRT_HostBufferSemantics", "PJRT_Error_Code"], ctypes.c_int
)
_TYPES = {"float32": 11, "float64": 12}
#: One replica, for any device.
OPTIONS = bytes.fromhex("1a0420012801 2001")


def struct(name, **values):
    """Arrays and bytes among the values stand for their addresses."""
    body = re.search(rf"struct PJRT_{name} {{(.*?)}};", _HEADER, re.DOTALL)[1]
    body = re.sub(r"\w+ \(\*(\w+)\)\([^)]*\)", r"void* \1", body)
    declared = [line.strip().rpartition(" ") for line in body.split(";")[:-1]]
    fields = [(field, _NARROW.get(kind, ctypes.c_int64)) for kind, _, field in declared]
    made = type(name, (ctypes.Structure,), {"_fields_": fields})()
    made.struct_size, made.kept = ctypes.sizeof(made), []
    for field, value in values.items():
        made.kept.append(value := np.frombuffer(value, "u1") if isinstance(value, bytes) else value)
        setattr(made, field, value.ctypes.data if isinstance(value, np.ndarray) else value)
    return made


def words(values):
    return np.array(values, np.int64)


class Plugin:
    def __init__(self, path):
        get_api = ctypes.CDLL(str(path)).GetPjrtApi
        get_api.restype = ctypes.POINTER(ctypes.c_int64)
        self._table = get_api()
        self.call("Plugin_Initialize")

    def _invoke(self, name, args):
        address = self._table[_WORDS_BEFORE_FUNCTIONS + _FUNCTIONS.index(name)]
        if not address:
            raise NotImplementedError(name)
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)(ctypes.byref(args))

    def call(self, name, /, **values):
        args = struct(f"{name}_Args", **values)
        if error := self._invoke(name, args):
            self._invoke("Error_Message", message := struct("Error_Message_Args", error=error))
            raise RuntimeError(ctypes.string_at(message.message, message.message_size).decode())
        return args


class Client:
    def __init__(self, plugin):
        self.plugin, self.call = plugin, plugin.call
        self.handle = self.call("Client_Create").client
        found = self.call("Client_AddressableDevices", client=self.handle)
        array = ctypes.c_int64 * found.num_addressable_devices
        self.devices = list(array.from_address(found.addressable_devices))

    def upload(self, array, late=False):
        return self.call(
            "Client_BufferFromHostBuffer",
            client=self.handle,
            data=array,
            type=_TYPES[array.dtype.name],
            dims=words(array.shape),
            num_dims=array.ndim,
            host_buffer_semantics=late,
            device=self.devices[0],
        )

    def start_reading(self, buffer, into):
        """With no layout."""
        return self.call("Buffer_ToHostBuffer", src=buffer, dst=into, dst_size=into.nbytes).event

    def read(self, buffer, like):
        self.call("Event_Await", event=self.start_reading(buffer, found := np.zeros_like(like)))
        return found

    def compile(self, text, options=OPTIONS):
        code = text.encode()
        program = struct("Program", code=code, code_size=len(code), format=b"mlir", format_size=4)
        return self.call(
            "Client_Compile",
            client=self.handle,
            program=ctypes.addressof(program),
            compile_options=options,
            compile_options_size=len(options),
        ).executable

    def launch(self, executable, *buffers, device=0):
        """Its one result, and the event of its end."""
        arguments, result, done = words(buffers), words([0]), words([0])
        options = struct("ExecuteOptions")
        self.call(
            "LoadedExecutable_Execute",
            executable=executable,
            options=ctypes.addressof(options),
            argument_lists=words([arguments.ctypes.data]),
            num_devices=1,
            num_args=len(buffers),
            output_lists=words([result.ctypes.data]),
            device_complete_events=done,
            execute_device=self.devices[device],
        )
        return int(result[0]), int(done[0])
