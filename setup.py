import os

from Cython.Build import cythonize
from setuptools import Extension, setup

# For `make sanitize`. Unoptimised code compiles fastest, and keeps every access for checking.
SANITIZED = ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
OPTIMISED = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O3", "-g0"]
FLAGS = SANITIZED if os.environ.get("FOREBAY_SANITIZE") else OPTIMISED

setup(
    ext_modules=cythonize(
        [
            Extension(
                "forebay.kernels.*",
                ["src/forebay/kernels/*.pyx"],
                extra_compile_args=FLAGS,
                extra_link_args=FLAGS,
            )
        ],
        build_dir="build",
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
