"""The C helpers. They only make things faster, so the package installs without a compiler too."""

import tempfile

from setuptools import Extension, setup

helpers = [
    Extension(name, [f"src/{name.replace('.', '/')}.c"], optional=True, py_limited_api=True)
    for name in ("torchferry._collate._bulk", "torchferry._datasets.lines._entries")
]

# A build folder that stayed in the clone would put deleted modules into the next wheel.
with tempfile.TemporaryDirectory() as folder:
    setup(ext_modules=helpers, options={"build": {"build_base": folder}, "bdist_wheel": {"py_limited_api": "cp310"}})
