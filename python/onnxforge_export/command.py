"""The child process of `onnxforge export`. Its last line of output is the task, or the error."""

import argparse
import os
import shutil
import sys
import threading
from pathlib import Path
from typing import NoReturn

from .checkpoint import export_checkpoint


def _exit_with_message(message: str, status: int) -> NoReturn:
    sys.stderr.flush()
    print("\n" + " ".join(message.split()), flush=True)
    # No exit handler may print after that line.
    os._exit(status)


def _exit_with_parent(directory: Path) -> None:
    """The parent process keeps standard input open for as long as it expects the export."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("directory", type=Path, help="a temporary directory, removed on failure")
    parser.add_argument("--task")
    parser.add_argument("--trust-remote-code", action="store_true")
    arguments = parser.parse_args()
    threading.Thread(target=_exit_with_parent, args=[arguments.directory], daemon=True).start()
    try:
        task = export_checkpoint(**vars(arguments))
    except BaseException as error:
        shutil.rmtree(arguments.directory, ignore_errors=True)
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        _exit_with_message(f"{kind}{error}", 1)
    _exit_with_message(task, 0)
