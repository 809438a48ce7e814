"""The exceptions. Each is also the built-in one that a caller would expect in its place."""


class Error(Exception):
    """Anything that reslice refuses, or fails to do."""


class OptionError(Error, ValueError):
    """An option or a rule cannot be followed."""


class UnsupportedError(Error):
    """The input is sound but cannot be handled, or is beyond a stated limit."""


class CheckpointError(Error, ValueError):
    """Something is wrong with the checkpoint."""


class DamagedError(CheckpointError):
    """A file is not what its format demands."""


class IncompleteError(CheckpointError):
    """A file, a rank or a region that is needed is absent."""


class MismatchError(CheckpointError):
    """Parts that must fit together do not: steps, shapes, copies, a strategy and its files."""


class StorageError(Error, OSError):
    """A file could not be listed, read or written."""


class NotFoundError(StorageError, FileNotFoundError):
    """The path is absent, or holds no save at all."""


class ExistsError(StorageError, FileExistsError):
    """The destination exists, and `force` was not given."""
