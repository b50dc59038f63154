"""The C helper. It only makes large batches faster, so the package installs without a compiler too."""

import tempfile

from setuptools import Extension, setup

helper = Extension(
    "torchferry._collate._uncached", ["src/torchferry/_collate/_uncached.c"], optional=True, py_limited_api=True
)

# A build folder that stayed in the clone would put deleted modules into the next wheel.
with tempfile.TemporaryDirectory() as folder:
    setup(ext_modules=[helper], options={"build": {"build_base": folder}, "bdist_wheel": {"py_limited_api": "cp310"}})
