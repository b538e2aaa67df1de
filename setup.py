"""Compiles `dagserve_ext`; everything else is declared in pyproject.toml."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DIRECTIVES = {"language_level": 3, "boundscheck": False, "wraparound": False, "auto_pickle": False}


class BuildOnEveryCore(build_ext):
    """Runs Cython only when compiling, so that making an sdist or reading the metadata is instant."""

    def run(self):
        self.parallel = self.parallel or CORES
        translated = cythonize(self.extensions, build_dir="build", compiler_directives=DIRECTIVES, nthreads=CORES)
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]
        super().run()


def extension(source):
    # These flags come last and so win. An optimisation level in CFLAGS, such as -O0 for a quick build, is left alone.
    has_level = any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split())
    return Extension(
        f"dagserve_ext.{source.stem}",
        [source.as_posix()],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=[] if has_level else ["-O2", "-g0", "-fno-plt"],
    )


def main(**directives):
    DIRECTIVES.update(directives)
    setup(
        ext_modules=[extension(source) for source in sorted(Path("dagserve_ext").glob("*.pyx"))],
        cmdclass={"build_ext": BuildOnEveryCore},
    )


if __name__ == "__main__":  # Cython's worker processes import this file, and so does tests.sanitise.
    main()
