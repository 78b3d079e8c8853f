"""Builds the Cython extensions; everything else is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup


def suits_target(source: Path) -> bool:
    return sysconfig.get_platform().startswith("linux") or not source.stem.endswith("linux")


extensions = [
    Extension(".".join(source.with_suffix("").parts), [source.as_posix()])
    for source in sorted(Path("turnout").rglob("*.pyx"))
    if suits_target(source)
]
setup(ext_modules=cythonize(extensions), options={"build_ext": {"parallel": os.cpu_count()}})
