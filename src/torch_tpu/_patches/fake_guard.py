"""The stand-in for CUDA's device guard that fake tensors install where there is no GPU."""

import functools
import threading

from torch_tpu._patches.registry import Function


def install_from_a_lasting_thread(install: Function) -> Function:
    @functools.cache
    def install_and_hold() -> None:
        installed = threading.Event()

        def hold() -> None:
            try:
                install()
            finally:
                installed.set()
            threading.Event().wait()

        threading.Thread(target=hold, name="torch_tpu fake guard", daemon=True).start()
        installed.wait()

    def install_for_good() -> None:
        is_main = threading.current_thread() is threading.main_thread()
        (install if is_main else install_and_hold)()

    return install_for_good
