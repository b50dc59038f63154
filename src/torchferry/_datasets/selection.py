"""Length, indices and slices for datasets that read records from a store.

A dataset shows a range of its store's positions. A slice is the same dataset with a narrower range: it copies no data.
"""

import operator
from typing import Any, SupportsIndex, TypeVar, overload

from torch.utils.data import Dataset

_Self = TypeVar("_Self", bound="Selection")


class Selection(Dataset[Any]):
    """A subclass provides `_positions`, `_read` and `_content_mark`. Slices share all its other attributes."""

    _positions: range

    def _read(self, position: int) -> Any:
        """Return the record at a position of the whole store."""
        raise NotImplementedError

    def _content_mark(self) -> object:
        """Return something small that tells this store from others, and is the same on every machine."""
        raise NotImplementedError

    def _sample_marks(self) -> list[Any]:
        """What the loader compares between ranks and with a checkpoint.

        It is one mark, since the loader takes datasets to be the same if any of their marks is.
        """
        shown = self._positions
        if len(self) != len(shown):  # A subclass picks its own samples.
            return []
        return [(len(shown), list(shown[:2]), self._content_mark())]

    def _position(self, index: SupportsIndex) -> int:
        try:
            return self._positions[index]
        except IndexError:
            raise IndexError(
                f"index {operator.index(index)} is out of range for a {type(self).__name__} of length {len(self)}"
            ) from None
        except TypeError:
            raise TypeError(
                f"{type(self).__name__} indices must be integers or slices, not {type(index).__name__}. "
                "To pick several samples, use torch.utils.data.Subset(dataset, indices)."
            ) from None

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self: _Self, index: slice) -> _Self: ...

    @overload
    def __getitem__(self, index: SupportsIndex) -> Any: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if not isinstance(index, slice):
            return self._read(self._position(index))
        view = object.__new__(type(self))
        vars(view).update(vars(self), _positions=self._positions[index])
        return view
