"""What ndwire raises. Each class is also the built-in exception that fits it."""

import builtins


class Error(Exception):
    """The base of them all."""

    accepted: bool | None = False
    """Whether the update of the failed call counts. None if the node has not confirmed it."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait has ended. The message says what it was for."""


class InvalidError(Error, ValueError):
    """An argument, an update or a message does not fit."""


class NotFoundError(Error, LookupError):
    """The nodes have no such model, or no longer have it."""


class LossError(Error, ConnectionError):
    """A peer is lost, and messages or updates may be missing. A stream goes on afterwards."""


class KeyMismatchError(Error, PermissionError):
    """The two ends do not have the same key."""


class LimitError(Error, MemoryError):
    """A limit of size or memory is reached."""


class ResourceError(Error, OSError):
    """The system has refused a file, an address or a name."""


class ClosedError(Error, ValueError):
    """The handle is closed."""


class ForkError(Error, RuntimeError):
    """The handle belongs to the parent process. Open a new one."""
