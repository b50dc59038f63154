"""An image with its columns: the part of a dataset that its slices and copies share.

This is where a header becomes objects, so it decides what a file may ask for.
"""

import functools
from typing import Any

from torchferry._datasets.packed import columns, dtypes, objects
from torchferry._datasets.packed.classes import find_class, unpickled
from torchferry._datasets.packed.container import PackedFileError, Spec, damaged, too_new
from torchferry._datasets.packed.image import Image

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)


class Store:
    def __init__(self, image: Image, classes: list[type] | None, allow_pickle: bool) -> None:
        """`classes` are those that the image names, or None to look for them in this program."""
        self.image, self._allow_pickle = image, allow_pickle
        #: Whether these samples would be packed to the same bytes in any process.
        self.has_stable_bytes = True
        try:
            self._classes = self._find_classes() if classes is None else classes
            self.root = self._column(image.header.root)
        except PackedFileError:
            raise
        except _MALFORMED as error:
            raise damaged(image.name, f"the description of its columns is malformed ({error!r})") from error

    def read(self, position: int) -> Any:
        self.image.check_unchanged()
        try:
            return self.root.read(position)
        except IndexError as error:  # As an IndexError, it would pass for the end of the dataset.
            raise damaged(self.image.name, f"sample {position} points outside its columns") from error

    def __reduce__(self) -> tuple[Any, ...]:
        # The classes go as objects, so that the pickler in use can carry those that have no importable name.
        return Store, (self.image, self._classes, self._allow_pickle)

    def __deepcopy__(self, memo: object) -> "Store":
        return self

    def _find_classes(self) -> list[type]:
        return [
            find_class(entry["module"], entry["name"], self.image.name, may_import=self._allow_pickle)
            for entry in self.image.header.classes
        ]

    def _column(self, spec: Spec) -> columns.Column:
        buffers = self.image.buffers
        parts = [self._column(part) for part in spec.get("columns", ())]
        match spec["kind"]:
            case "none":
                return columns.Column()
            case "bool" | "int" | "float":
                return columns.NumberColumn(buffers[spec["values"]])
            case "str" | "bytes" as kind:
                return columns.TextColumn(buffers[spec["values"]], buffers[spec["offsets"]], decode=kind == "str")
            case "tensor" | "ndarray" | "scalar":
                self._check_dtype(spec)
                return columns.ArrayColumn(spec, buffers)
            case "list":
                return columns.ListColumn(self._column(spec["items"]), buffers[spec["offsets"]])
            case "tuple":
                return columns.TupleColumn(parts)
            case "dict":
                keys = [tuple(key) if isinstance(key, list) else key for key in spec["keys"]]
                return columns.DictColumn(dict(zip(keys, parts, strict=True)))
            case "union":
                return columns.UnionColumn(parts, buffers[spec["choices"]], buffers[spec["rows"]])
            case "object":
                return self._object_column(spec, self._column(spec["state"]))
        raise too_new(self.image.name, f"it has a column of the kind {spec['kind']!r}")

    def _check_dtype(self, spec: Spec) -> None:
        name = spec["dtype"]
        if not (name in dtypes.TENSOR_NAMES.values() if spec["kind"] == "tensor" else dtypes.is_array_type(name)):
            raise PackedFileError(
                f"{self.image.name} holds values of the dtype {name!r}, which cannot be read here. "
                "Upgrade torch and torchferry to the versions that wrote it."
            )

    def _object_column(self, spec: Spec, state: columns.Column) -> columns.Column:
        codec, name = spec["codec"], self.image.name
        if codec in objects.UNSTABLE_CODECS or spec.get("rules"):  # The rules' digest depends on Python's version.
            self.has_stable_bytes = False
        if codec in objects.STANDARD_BUILDERS:
            return columns.ObjectColumn(spec, state, objects.STANDARD_BUILDERS[codec])
        if codec in objects.CLASS_CODECS:
            cls = self._classes[spec["class"]]
            if mismatch := objects.class_mismatch(spec, cls):
                raise PackedFileError(
                    f"{name} holds objects of the class {cls.__qualname__}, which {mismatch}. "
                    "Restore the class, or pack the samples again."
                )
            return columns.ObjectColumn(spec, state, objects.class_builder(codec, cls), cls)
        if codec != objects.PICKLE:
            raise too_new(name, f"it has objects of the kind {codec!r}")
        if not self._allow_pickle:
            raise PackedFileError(
                f"{name} holds pickled objects ({spec['type']} at {spec['field']}), and unpickling can run any code. "
                "If you trust the file, open it with allow_pickle=True."
            )
        return columns.ObjectColumn(spec, state, functools.partial(unpickled, self._classes))
