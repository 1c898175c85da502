"""The process in which JAX traces kernels, away from the chip and from the user's JAX settings."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
import threading

PACKAGE = "torch_tpu_kernels"
_USERS_SETTINGS = ("JAX_", "XLA_", "TPU_", "LIBTPU_")


class _Process:
    def __init__(self) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_USERS_SETTINGS)}
        environment |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (until `stop`)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", PACKAGE],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # Ctrl-C is the user's process's to handle
        )

    def ask(self, request: str) -> dict[str, str]:
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        print(request, file=self._child.stdin, flush=True)
        if answer := self._child.stdout.readline():
            return dict(json.loads(answer))
        self._log.seek(0)
        last = self._log.read().strip().rpartition("\n")[2]
        raise ChildProcessError(last or f"its process ended with the status {self._child.wait()}")

    def stop(self) -> None:
        self._child.kill()
        self._child.communicate()
        self._log.close()


_lock = threading.Lock()
_running: list[_Process] = []
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _stop() -> None:
    while _running:
        _running.pop().stop()


def module_for(request: str) -> str:
    with _lock:
        try:
            if not _running:
                _running.append(_Process())
            answer = _running[0].ask(request)
        except BaseException as error:
            _stop()  # its next answer would be to this request
            if not isinstance(error, OSError):
                raise
            answer = {"error": str(error)}
    if "error" in answer:
        raise RuntimeError(f"JAX could not make it: {answer['error']}")
    return answer["module"]
