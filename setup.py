"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError


class BuildKernels(build_ext):
    """Tries OpenMP, then our own threads. If both fail, `optional` lets the install go on."""

    def build_extension(self, ext: Extension) -> None:
        flags = ext.extra_compile_args
        try:
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except (CCompilerError, ExecError):
            self.warn("the kernels did not build with OpenMP; trying with POSIX threads")
            ext.extra_compile_args, ext.extra_link_args = [*flags, "-pthread"], ["-pthread"]
            super().build_extension(ext)


kernels = Extension(
    "foredraft.kernels._cpu",
    sources=sorted(glob("src/foredraft/kernels/csrc/*.c")),
    depends=sorted(glob("src/foredraft/kernels/csrc/*.h")),
    # No contraction: a sum must round the same way in every tile shape.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno"],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[kernels],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},  # one wheel serves every later Python
)
