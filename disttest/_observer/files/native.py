"""Watches the savers and loaders that open their files in native code."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import zlib
from collections.abc import Callable, Hashable
from time import monotonic_ns as now
from typing import Any

from disttest._observer.files.callers import Caller, caller_at
from disttest._observer.files.log import FileLog, path_of
from disttest._observer.files.writers import Writers
from disttest._platform import stand_ins
from disttest._platform.when_imported import when_imported
from disttest._torch import hooks
from disttest._trace.files import Action

__tracebackhide__ = __passes_calls_on__ = True

_Function = Callable[..., Any]
# Each with what its constructor does, and that one's name for the path.
_CLASSES = (
    ("pyarrow.parquet", "ParquetWriter", Action.WRITE, "where"),
    ("pyarrow.parquet", "ParquetFile", Action.READ, "source"),
    ("pyarrow.parquet", "ParquetDataset", Action.READ, "path_or_paths"),
    ("h5py", "File", None, "name"),
)


class NativeFiles:
    """The wrappers of torch's, safetensors', Parquet's and HDF5's."""

    def __init__(
        self, log: FileLog, writers: Writers, note_read: Callable[[str, Caller], None]
    ) -> None:
        self._log = log
        self._writers = writers
        self._note_read = note_read
        self._archives: dict[int, tuple[str | None, contextlib.ExitStack]] = {}
        self._open: dict[int, tuple[str, Hashable]] = {}
        """The path of each object that writes one, and the rank's progress when it began."""

    def install(self) -> None:
        hooks.OPEN_ARCHIVE.wrap(self._open_archive)
        hooks.CLOSE_ARCHIVE.wrap(self._close_archive)
        for row in hooks.PROGRAM_SAVERS:
            row.wrap(functools.partial(self._user, Action.WRITE, 1, "f"))
        for row in hooks.PROGRAM_LOADERS:
            row.wrap(functools.partial(self._user, Action.READ, 0, "f"))
        when_imported("safetensors", self._watch_safetensors)
        when_imported("pandas", self._watch_pandas)
        when_imported("pyarrow.parquet", self._watch_parquet_folders)
        for each in _CLASSES:
            when_imported(each[0], functools.partial(self._watch_class, *each))

    def _subject(self, name: object) -> tuple[str, Caller] | None:
        path = path_of(name) if self._log.is_on else None
        caller = caller_at(sys._getframe()) if path else None
        return (path, caller) if path and caller else None

    def _opening(
        self, subject: tuple[str, Caller] | None, action: Action
    ) -> contextlib.AbstractContextManager[None]:
        return self._writers.opening(*subject, action) if subject else contextlib.nullcontext()

    def _user(self, action: Action | None, at: int, name: str, original: _Function) -> _Function:
        """Wraps a function whose argument of that place and name is a path. Its bytes go unseen.

        With no action, the next argument is an HDF5 mode.
        """

        @functools.wraps(original)
        def use(*args: Any, **kwargs: Any) -> Any:
            if is_constructor := original.__name__ == "__init__":
                self._open.pop(id(args[0]), None)  # That of one which was freed, but not closed.
            does = action or _hdf5_action(*args[at + 1 :], **kwargs)
            subject = self._subject(args[at] if len(args) > at else kwargs.get(name))
            if subject and does is Action.READ:
                self._note_read(*subject)
            if not subject or does in (None, Action.READ):
                return original(*args, **kwargs)
            with self._opening(subject, does):
                result = original(*args, **kwargs)
            self._writers.note_close(subject[0], None)
            if is_constructor:
                self._open[id(args[0])] = subject[0], self._log.progress
            return result

        return use

    def _closer(self, original: _Function) -> _Function:
        """Such a file is whole only once it is closed."""

        @functools.wraps(original)
        def close(file: object) -> None:
            (path, progress), began = self._open.pop(id(file), (None, None)), now()
            original(file)
            if progress != self._log.progress and (subject := self._subject(path)):
                self._log.record(Action.FLUSH, *subject, began)

        return close

    def _watch_class(self, module: str, kind: str, action: Action | None, name: str) -> None:
        owner = getattr(sys.modules[module], kind)
        owner.__init__ = self._user(action, 1, name, owner.__init__)
        if action is not Action.READ:
            owner.close = self._closer(owner.close)

    def _watch_pandas(self) -> None:
        """It may open the file itself, in Arrow's C++."""
        frame = sys.modules["pandas"].DataFrame
        plain, watched = frame.to_parquet, self._user(Action.WRITE, 1, "path", frame.to_parquet)

        @functools.wraps(plain)
        def to_parquet(*args: Any, **kwargs: Any) -> Any:
            # With partitions the path is a folder, in which each call makes files of its own.
            return (plain if kwargs.get("partition_cols") else watched)(*args, **kwargs)

        frame.to_parquet = to_parquet

    def _watch_parquet_folders(self) -> None:
        owner = sys.modules["pyarrow.parquet"].ParquetDataset
        original = owner.__init__

        @functools.wraps(original)
        def note_files(dataset: Any, *args: Any, **kwargs: Any) -> None:
            original(dataset, *args, **kwargs)
            for subject in filter(None, map(self._subject, dataset.files)):
                self._note_read(*subject)

        owner.__init__ = note_files

    def _open_archive(self, original: _Function) -> _Function:
        def open_archive(archive: object, name: Any, *args: Any, **kwargs: Any) -> None:
            if not str(name).isascii():  # torch leaves such a name to Python's open.
                original(archive, name, *args, **kwargs)
                return
            subject = self._subject(name)
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._log.around_native_save(name, "torch"))
                with self._opening(subject, Action.WRITE):
                    original(archive, name, *args, **kwargs)
                self._archives[id(archive)] = subject and subject[0], stack.pop_all()

        return open_archive

    def _close_archive(self, original: _Function) -> _Function:
        def close_archive(archive: Any, *args: Any) -> Any:
            path, stack = self._archives.pop(id(archive), (None, contextlib.ExitStack()))
            with stack:
                result = original(archive, *args)
            if path is not None:
                self._writers.note_close(path, _id_of_archive(archive))
            return result

        return close_archive

    def _watch_safetensors(self) -> None:
        def note_open(_: object, filename: object = None, *args: Any, **kwargs: Any) -> None:
            if subject := self._subject(filename):
                self._note_read(*subject)

        # Libraries have imported the class by name. Its __new__ opens the file, but cannot be set.
        sys.modules["safetensors"].safe_open.__init__ = note_open
        for name in ("safetensors.torch", "safetensors.numpy"):
            when_imported(name, functools.partial(self._watch_functions, name))

    def _watch_functions(self, module: str) -> None:
        stand_ins.replace(sys.modules[module], "serialize_file", self._serialize)
        stand_ins.replace(sys.modules[module], "safe_open", self._load)

    def _load(self, original: _Function, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Unlike __init__, this also sees the read of a file that is not there yet."""
        if subject := self._subject(filename):
            self._note_read(*subject)
        return original(filename, *args, **kwargs)

    def _serialize(self, original: _Function, data: Any, filename: Any, **kwargs: Any) -> Any:
        with self._log.around_native_save(filename, "safetensors"):
            if (subject := self._subject(filename)) is None:
                return original(data, filename, **kwargs)
            with self._opening(subject, Action.WRITE):
                result = original(data, filename, **kwargs)
        metadata = sorted((kwargs.get("metadata") or {}).items())
        tensors = [(name, *_described(data[name])) for name in sorted(data)]
        self._writers.note_close(subject[0], zlib.crc32(ascii((metadata, tensors)).encode()))
        return result


def _hdf5_action(
    mode: object = None, driver: object = None, *_: object, **options: object
) -> Action | None:
    """None where HDF5 itself lets processes share the file."""
    if driver in ("mpio", "core") or options.get("swmr"):
        return None
    if mode in (None, "r"):
        return Action.READ
    return Action.APPEND if mode in ("a", "r+") else Action.WRITE


@hooks.ARCHIVE_ID.guard(None)
def _id_of_archive(archive: Any) -> Hashable:
    """torch makes it of the names and the checksums of the records."""
    return str(hooks.ARCHIVE_ID.value(archive.file_like))


def _described(tensor: Any) -> tuple[object, ...]:
    """From safetensors 0.8 the serializer is given addresses, and no longer bytes."""
    if isinstance(tensor, dict):
        return tensor["dtype"], list(tensor["shape"]), zlib.crc32(tensor["data"])
    data = (ctypes.c_char * tensor.data_len).from_address(tensor.data_ptr)
    return tensor.dtype, list(tensor.shape), zlib.crc32(data)
