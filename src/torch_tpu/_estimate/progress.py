"""Says what a long tool is doing, since silence looks like a hang."""

import sys
import threading
import time
from typing import Self

_EVERY_SECONDS = 5.0


class Progress:
    """Within its block, writes `task` to stderr every few seconds."""

    def __init__(self, tool: str = "estimate") -> None:
        self._tool = tool
        self.task = "starting"
        self._start = time.monotonic()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._report, daemon=True)

    def _report(self) -> None:
        while not self._done.wait(_EVERY_SECONDS):
            seconds = time.monotonic() - self._start
            print(
                f"torch_tpu {self._tool}, {seconds:.0f} s: {self.task}", file=sys.stderr, flush=True
            )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
