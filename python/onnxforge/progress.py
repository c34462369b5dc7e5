"""A line of progress on stderr, in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Callback = Callable[[str, int, int], None]
Progress = bool | Callback | None
"""True or False, a function of (task, done, total), or None for a terminal or notebook only."""

BAR_WIDTH = 30


@contextmanager
def create_progress_callback(progress: Progress) -> Iterator[Callback | None]:
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if progress is not True:
        yield progress or None
        return
    line, current_task, start, start_done = "", "", 0.0, 0

    def print_progress(task: str, done: int, total: int) -> None:
        nonlocal line, current_task, start, start_done
        if task != current_task:
            current_task, start, start_done = task, time.monotonic(), done
        seconds = (time.monotonic() - start) * (total - done) / max(done - start_done, 1)
        remaining = f"{seconds:.0f} s left" if done > start_done else ""
        line = f"{task:22} [{'=' * (BAR_WIDTH * done // max(total, 1)):{BAR_WIDTH}}] {remaining:14}"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield print_progress
    finally:
        if line:
            print(f"\r{'':{len(line)}}\r", end="", file=sys.stderr, flush=True)
