"""Stand-ins for the machines that have TPUs, with the strict plugin in libtpu's place."""

from pathlib import Path
from typing import NamedTuple

from support import STRICT

from torch_tpu_autoload.chips import BY_PCI_DEVICE


class Host(NamedTuple):
    chip: str
    devices: int
    #: What it sets before the user does anything.
    presets: dict[str, str]

    def environment(self, folder, worker=0):
        """`folder` is shared by the hosts of one slice."""
        (model,) = (model for model, name in BY_PCI_DEVICE.items() if name == self.chip)
        for slot in range(self.devices):
            (device := folder / "bus" / str(slot)).mkdir(parents=True, exist_ok=True)
            (device / "vendor").write_text("0x1ae0\n")
            (device / "device").write_text(f"{model}\n")
        return {name: value.format(worker=worker) for name, value in self.presets.items()} | {
            "PYTHONPATH": str(Path(__file__).parent),
            "STAND_IN_BUS": str(folder / "bus"),
            "TORCH_TPU_PLATFORM": "",
            "TPU_LIBRARY_PATH": str(STRICT),
            "STRICT_PLUGIN_CHIP": self.chip,
            "STRICT_PLUGIN_HOST": str(folder),
        }


def _one_host(chips):
    return {
        "TPU_CHIPS_PER_HOST_BOUNDS": chips,
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }


HOSTS = {
    "vm": Host("v5e", 4, {}),
    "kaggle": Host(
        "v5e", 8, _one_host("2,4,1") | {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"}
    ),
    "colab": Host("v6e", 1, _one_host("1,1,1")),
    "gke": Host(
        "v7",
        8,
        _one_host("2,2,1")
        | {"TPU_TOPOLOGY": "2x2x1"}
        | {"TPU_PROCESS_ADDRESSES": "localhost:8471", "TPU_PROCESS_PORT": "8471"},
    ),
}


def settings_seen(folder, task):
    """The variables that the plugin had when it made that task's client."""
    return dict(
        line.split("=", 1) for line in (folder / f"process-{task}").read_text().splitlines()
    )
