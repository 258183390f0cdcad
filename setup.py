"""Builds the optional CPU kernels. Everything else is in pyproject.toml."""

import importlib.util
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sources = runpy.run_path("gizquant_jax/_backends/native/sources.py")
xla_headers = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")
# jaxlib's own minimum. Some Pythons ask for 10.9, whose C++ library lacks parts of C++17.
oldest_system = ["-mmacosx-version-min=11.0"] if sys.platform == "darwin" else []


class BuildInParallel(build_ext):
    """Setuptools by itself compiles the files of one extension in turn."""

    def build_extensions(self):
        compile_in_turn = self.compiler.compile

        def compile_at_once(units, **options):
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                jobs = [pool.submit(compile_in_turn, [unit], **options) for unit in units]
                return [path for job in jobs for path in job.result()]

        self.compiler.compile = compile_at_once
        super().build_extensions()


kernels = Extension(
    "gizquant_jax._backends.native._kernels",
    sources=[path.as_posix() for path in sources["UNITS"]],
    depends=[path.as_posix() for path in sources["HEADERS"]],
    define_macros=[("GIZQUANT_SOURCE_DIGEST", str(sources["digest"]()))],
    extra_compile_args=[*sources["FLAGS"], *oldest_system, "-isystem", str(xla_headers)],
    extra_link_args=oldest_system,
    language="c++",
    # Without a compiler XLA does the work, but a wheel for others must not lack its kernels.
    optional=not os.environ.get("GIZQUANT_REQUIRE_NATIVE"),
    py_limited_api=True,  # It uses nothing of Python, so one build serves every version.
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildInParallel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
