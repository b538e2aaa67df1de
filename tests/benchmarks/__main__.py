"""Print each speed target beside its peer: `python -m tests.benchmarks [section ...]`.

Of `interfaces` and `growth`, `section:text` runs only the rows whose names contain the text.
"""

import argparse
import importlib
import logging
import os
import platform

SECTIONS = [
    "scheduling",
    "model_calls",
    "fusing",
    "faces",
    "formats",
    "experiments",
    "live",
    "gpu",
    "observing",
    "serving",
    "ports",
    "interfaces",
    "growth",
    "remote",
    "scaling",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    sections = parser.parse_args().sections or SECTIONS
    if unknown := {section.partition(":")[0] for section in sections} - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    os.environ.update(HAMILTON_TELEMETRY_ENABLED="false", ORT_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="2")
    logging.disable(logging.WARNING)
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores\n")
    print("| Work | dagserve | Beside | Result | Target |\n|---|---|---|---|---|")
    for section in sections:
        name, *only = section.split(":", 1)
        for result in importlib.import_module(f"tests.benchmarks.{name}").run(*only):
            print(result.row(), flush=True)


if __name__ == "__main__":
    main()
