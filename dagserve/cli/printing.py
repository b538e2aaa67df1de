"""Standard output, whatever its encoding and however long its reader stays."""

import os
import sys


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        # In one write, so that nothing which a request prints comes in between.
        print(f"{text}\n".encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
