"""The native classes.

Every call that waits gives up the GIL and ends at Ctrl-C. Its `timeout` is in seconds, None means
no limit, and when it is left out the handle's own holds.
"""

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from os import PathLike
from types import EllipsisType, TracebackType
from typing import (
    Any,
    Literal,
    ParamSpec,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    final,
    overload,
    type_check_only,
)

from ._tensors import Array
from .specs import Init, Rule, Updater

__all__ = [
    "Cancellation",
    "Client",
    "Follower",
    "Key",
    "Loan",
    "Message",
    "Model",
    "Node",
    "Publisher",
    "Subscriber",
    "__version__",
    "close_all",
    "connect",
    "run_command",
    "stats",
    "strip_compile_prefix",
]
__version__: str

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Timeout: TypeAlias = float | EllipsisType | None
_Path: TypeAlias = str | PathLike[str]
_Shape: TypeAlias = int | Sequence[int]
_Operator: TypeAlias = Literal["set", "add", "sub", "mul", "div", "min", "max"]
# An array, a tensor, Rows or Along; a mapping of names to those; or a torch.nn.Module.
_Values: TypeAlias = Any
# Integers of up to 64 bits, as an array, a tensor or a list.
_Ids: TypeAlias = Any

@type_check_only
class _Options(TypedDict, total=False):
    key: Key | None
    key_file: _Path | None
    plaintext: bool
    spin: bool
    peer_timeout: float
    mtu: int
    log_len: int
    term_len: int
    window_len: int
    receive_buffer_len: int
    send_buffer_len: int
    offload: bool
    interface: str | None
    ttl: int | None
    max_message_len: int
    max_held_len: int
    max_peers: int

@type_check_only
class _PublisherOptions(_Options, total=False):
    flow_control: Literal["min", "max"]
    group_tag: int | None
    min_group_size: int

@type_check_only
class _SubscriberOptions(_Options, total=False):
    group_tag: int | None
    reliable: bool
    tether: bool

@type_check_only
class _NodeOptions(_Options, total=False):
    data: _Path | None
    checkpoints_only: float | None
    journal_len: int
    relay: str | Sequence[str] | None
    http: str | None
    threads: int
    max_models: int
    max_models_len: int
    max_pending_len: int

@type_check_only
class _Scope(TypedDict, total=False):
    tensor: str
    rows: _Ids
    columns: _Ids
    elements: _Ids
    along: Sequence[int]
    index: int

@final
class Key:
    """256 random bits that let their holder in. It is never printed or pickled."""

    @staticmethod
    def generate() -> Key: ...
    @staticmethod
    def read(path: _Path) -> Key:
        """Reads a file of `save` or of `ndwire keygen`."""
    @staticmethod
    def from_bytes(data: bytes) -> Key:
        """The key of 32 random bytes. A password is no key."""
    def save(self, path: _Path) -> None:
        """Writes a new file that only its owner can read."""

@final
class Message(Mapping[str, Any]):
    """Arrays by name. They are read-only views, which stay as they are while you keep them."""

    @property
    def array(self) -> Array:
        """Its only array."""
    @property
    def data(self) -> bytes:
        """A copy of the bytes that were sent, or of the whole frame if those were arrays."""
    @property
    def buffer(self) -> memoryview:
        """`data` without the copy."""
    @property
    def meta(self) -> Any:
        """The sender's metadata, or an empty dict."""
    @property
    def skipped(self) -> int:
        """How many messages or versions were passed over just before this one."""
    @property
    def version(self) -> int | Any:
        """The model's version for a follower, and otherwise None."""
    @property
    def sent_at(self) -> float | None:
        """When its arrays were sent or borrowed, by the sender's `time.time()`."""
    @property
    def source(self) -> str | None:
        """The publisher's address or process."""
    def copy_to(self, out: _T, *, strict: bool = True) -> _T:
        """Copies its arrays into an array, a mapping of arrays or a module, which it returns.

        With `strict=False` it skips the arrays that `out` lacks.
        """
    def __getitem__(self, name: str, /) -> Any: ...
    def get(self, name: str, default: Any = None, /) -> Any: ...
    def __iter__(self) -> Iterator[str]: ...
    def __len__(self) -> int: ...
    def __bool__(self) -> Literal[True]: ...

@final
class Publisher:
    """Sends messages, which each subscriber gets in order and once."""

    def __new__(
        cls,
        channel: str,
        stream: int = 1,
        *,
        timeout: _Timeout = ...,
        **options: Unpack[_PublisherOptions],
    ) -> Self:
        """Does not wait for a subscriber. Calls give up when nothing has moved for 30 s."""
    @property
    def channel(self) -> str:
        """The channel, with the port that was picked if it listens on port 0."""
    @property
    def stream(self) -> int: ...
    @property
    def subscribers(self) -> int: ...
    def wait_for(self, subscribers: int = 1, timeout: _Timeout = ...) -> None:
        """Waits until that many are connected."""
    def send(self, data: _Values | bytes, meta: Any = None, *, timeout: _Timeout = ...) -> None:
        """Waits for a subscriber and for room. After an error, nothing of it is delivered.

        `meta` is anything that `json` takes. Once this returns, `data` may be changed.
        """
    def send_async(
        self, data: _Values | bytes, meta: Any = None, *, timeout: _Timeout = ...
    ) -> Coroutine[Any, Any, None]: ...
    def borrow(
        self,
        shape: _Shape | Mapping[str, tuple[_Shape, Any]],
        dtype: Any = None,
        meta: Any = None,
        *,
        timeout: _Timeout = ...,
    ) -> Loan:
        """Room for an array, or for a dict of shapes and types. It waits as a send would."""
    def _offer(self, data: _Values | bytes, meta: Any) -> bool: ...
    def flush(self, timeout: _Timeout = ...) -> None:
        """Waits until every message so far has reached every subscriber."""
    def stats(self) -> dict[str, Any]:
        """Its counters, and its peers."""
    def add_destination(self, address: str) -> bool:
        """Also sends to that subscriber, on a fan-out. False if it already does."""
    def remove_destination(self, address: str) -> bool: ...
    def close(self, timeout: _Timeout = ...) -> None:
        """Flushes, and ends the stream."""
    def abort(self) -> None:
        """Ends the stream at once. Subscribers that lack part of it report a loss."""
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: object, exception: BaseException | None, traceback: TracebackType | None, /
    ) -> None: ...

@final
class Loan:
    """A message to fill in place. Unwritten bytes are zero, or were sent to every subscriber."""

    @property
    def array(self) -> Array:
        """Its only array."""
    def __getitem__(self, name: str, /) -> Array: ...
    def send(self) -> None:
        """Sends it, once, and makes its arrays read-only. So does the end of a `with` block.

        It is copied if you still have one of the arrays, or a view of one, under a name of its own.
        """
    def __enter__(self) -> Self: ...
    def __exit__(
        self, kind: object, exception: BaseException | None, traceback: object, /
    ) -> None: ...

@final
class Subscriber:
    """Receives the messages of a stream. Iteration ends when it is closed."""

    def __new__(
        cls,
        channel: str,
        stream: int = 1,
        *,
        latest: bool = False,
        until_end: bool = False,
        timeout: _Timeout = ...,
        **options: Unpack[_SubscriberOptions],
    ) -> Self:
        """It waits without limit unless told.

        With `latest` it gets only the newest message. With `until_end` it ends as if closed once
        all the publishers that it has had are gone.
        """
    @property
    def channel(self) -> str:
        """The channel, with the port that was picked if it listens on port 0."""
    @property
    def stream(self) -> int: ...
    @property
    def publishers(self) -> int: ...
    def recv(self, timeout: _Timeout = ...) -> Message:
        """The next message. A lost publisher raises LossError, once."""
    def recv_async(self, timeout: _Timeout = ...) -> Coroutine[Any, Any, Message]:
        """A cancelled call loses nothing."""
    def _poll(self) -> Message | None: ...
    def _arm(self) -> int | None: ...
    def stats(self) -> dict[str, Any]:
        """Its counters, and its peers."""
    def leave(self) -> None:
        """Takes nothing more. Iteration then ends after the last message that was acknowledged."""
    def close(self) -> int:
        """Returns how many messages were not taken. Open publishers raise LossError for them."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Message: ...
    def __aiter__(self) -> Self: ...
    def __anext__(self) -> Coroutine[Any, Any, Message]: ...

@final
class Node:
    """A node that runs in this process, on threads of its own, until it is closed or dropped."""

    def __new__(cls, address: str = "127.0.0.1:0", **options: Unpack[_NodeOptions]) -> Self: ...
    @property
    def address(self) -> str:
        """Where it listens, with the port that was picked if it was 0."""
    @property
    def http_address(self) -> str | None:
        """Where its status page is, if `http` asked for one."""
    @property
    def recovered(self) -> list[dict[str, Any]]:
        """The `name`, `version` and `went_back` of each model in its data folder."""
    def wait(self, timeout: _Timeout = ...) -> None:
        """Returns when it is closed, and raises if it has failed. No limit unless told."""
    def close(self) -> None:
        """Finishes storing, and lets its last replies out."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

def connect(
    servers: str | Sequence[str],
    worker: int | None = None,
    *,
    timeout: _Timeout = ...,
    **options: Unpack[_Options],
) -> Client:
    """A client of nodes, which may start later. Calls give up when nothing has moved for 30 s."""

@final
class Client:
    """Connections to some nodes. It and its models make one call at a time, from any thread."""

    @property
    def worker(self) -> int | None: ...
    def create(
        self,
        name: str,
        init: _Values,
        *,
        updater: Updater | None = None,
        rule: Rule | None = None,
        allow_non_finite: bool = False,
        timeout: _Timeout = ...,
    ) -> Model:
        """Makes a model, or opens one of the same tensors and training and leaves its values.

        A `Tensor` or a `Table` may stand in for an array.
        """
    def open(self, name: str, *, timeout: _Timeout = ...) -> Model: ...
    def load(
        self,
        name: str,
        path: _Path,
        *,
        updater: Updater | None = None,
        rule: Rule | None = None,
        allow_non_finite: bool | None = None,
        timeout: _Timeout = ...,
    ) -> Model:
        """Makes a model from a file of `Model.save`, or from any `.safetensors` file.

        What is left out is as it was saved, or else as in `create`.
        """
    def drop(self, name: str, *, timeout: _Timeout = ...) -> None: ...
    def status(self, *, timeout: _Timeout = ...) -> list[dict[str, Any]]:
        """The state of each node."""
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Model:
    """A model on its nodes. Every call is atomic over all of them, and counts once."""

    @property
    def name(self) -> str: ...
    @property
    def is_new(self) -> bool:
        """Whether the call that gave this handle made the model."""
    @property
    def spec(self) -> dict[str, Any]:
        """Its tensors, updater and rule."""
    @property
    def version(self) -> int:
        """The version that was published as of this handle's last call."""
    @property
    def next_pass(self) -> int:
        """The pass of this worker's next push. A worker that restarts resumes there."""
    def push(
        self,
        update: _Values,
        *,
        tensor: str | None = None,
        for_pass: int | None = None,
        basis: int | None = None,
        buffers: _Values | None = None,
        timeout: _Timeout = ...,
    ) -> None:
        """Returns when the update is accepted.

        It is ignored if this worker's push `for_pass` was taken before. `basis` is the version that
        it was computed from, if that is not the one last read. A gradient of None is skipped.
        `buffers` replace the model's, and are by default those of the module that is being trained.
        """
    def push_rows(
        self, ids: _Ids, values: Any, *, tensor: str | None = None, timeout: _Timeout = ...
    ) -> None: ...
    @overload
    def pull(
        self,
        out: None = None,
        *,
        tensor: str | None = None,
        strict: bool = True,
        timeout: _Timeout = ...,
    ) -> Any:
        """The published version: an array, or a dict where a dict went in."""
    @overload
    def pull(
        self, out: _T, *, tensor: str | None = None, strict: bool = True, timeout: _Timeout = ...
    ) -> _T:
        """Writes it into an array, a mapping of arrays or a module, which it returns.

        With `strict=False` it skips the tensors that `out` lacks.
        """
    @overload
    def push_pull(
        self,
        update: _Values,
        out: None = None,
        *,
        for_pass: int | None = None,
        buffers: _Values | None = None,
        strict: bool = True,
        timeout: _Timeout = ...,
    ) -> Any:
        """A push and a pull in one operation."""
    @overload
    def push_pull(
        self,
        update: _Values,
        out: _T,
        *,
        for_pass: int | None = None,
        buffers: _Values | None = None,
        strict: bool = True,
        timeout: _Timeout = ...,
    ) -> _T: ...
    def pull_rows(self, ids: _Ids, *, tensor: str | None = None, timeout: _Timeout = ...) -> Array:
        """One row for each id, in the shape of `ids`."""
    def follow(self, *, timeout: _Timeout = ...) -> Follower:
        """The current version and then later ones. It waits without limit unless told."""
    def read(self, *, timeout: _Timeout = ..., **scope: Unpack[_Scope]) -> Array:
        """Some elements of a tensor."""
    def set(
        self,
        values: _Values,
        *,
        op: _Operator = "set",
        timeout: _Timeout = ...,
        **scope: Unpack[_Scope],
    ) -> None:
        """Replaces values, or combines them with these, as one version and whatever the rule."""
    def aggregate(
        self,
        statistic: Literal["sum", "asum", "min", "max", "amin", "amax", "nnz", "nrm2"],
        *,
        timeout: _Timeout = ...,
        **scope: Unpack[_Scope],
    ) -> Any:
        """An int, a float or a complex."""
    def apply(
        self,
        function: Literal[
            "fill",
            "scale",
            "abs",
            "sign",
            "clip",
            "round",
            "floor",
            "ceil",
            "sqrt",
            "exp",
            "log",
            "pow",
            "soft_threshold",
        ],
        *arguments: complex,
        timeout: _Timeout = ...,
        **scope: Unpack[_Scope],
    ) -> None:
        """Replaces each element with a function of it, as in `apply("clip", -1, 1)`."""
    def initialise(
        self, init: Init, *, timeout: _Timeout = ..., **scope: Unpack[_Scope]
    ) -> None: ...
    def eye(self, *, tensor: str | None = None, timeout: _Timeout = ...) -> None: ...
    def diag(self, values: Any, *, tensor: str | None = None, timeout: _Timeout = ...) -> None: ...
    def dot(self, a: int, b: int, *, tensor: str | None = None, timeout: _Timeout = ...) -> Any:
        """The dot product of two rows."""
    def equal(self, a: int, b: int, *, tensor: str | None = None, timeout: _Timeout = ...) -> bool:
        """Whether two rows are equal."""
    def axpy(
        self, alpha: complex, x: int, y: int, *, tensor: str | None = None, timeout: _Timeout = ...
    ) -> None:
        """Adds `alpha` times row `x` to row `y`."""
    def copy_row(
        self, row: int, into: int, *, tensor: str | None = None, timeout: _Timeout = ...
    ) -> None: ...
    def combine_rows(
        self,
        op: _Operator,
        left: int,
        right: int,
        into: int,
        *,
        tensor: str | None = None,
        timeout: _Timeout = ...,
    ) -> None: ...
    def set_lr(self, lr: float, *, timeout: _Timeout = ...) -> None:
        """Changes the learning rate, from the pass that closes next."""
    def set_encoding(
        self,
        encoding: Literal["bfloat16", "float16"] | None = None,
        *,
        threshold: float | None = None,
    ) -> None:
        """Makes this handle's later pushes to float32 tensors smaller."""
    def remainder(self) -> dict[str, Any]:
        """What a threshold has kept back, by tensor."""
    def set_remainder(self, values: _Values) -> None: ...
    def join(self, *, timeout: _Timeout = ...) -> None:
        """Makes this worker one of the model's, even if there are enough without it."""
    def leave(self, *, timeout: _Timeout = ...) -> None:
        """The other workers go on without this one."""
    def save(self, path: _Path, *, optimizer_state: bool = True, timeout: _Timeout = ...) -> int:
        """Writes one version, with the rule's state, as `.safetensors`. Returns the version."""

@final
class Follower:
    """Gets every version while it keeps up, and the newest when it has fallen behind."""

    def recv(self, timeout: _Timeout = ...) -> Message: ...
    def recv_async(self, timeout: _Timeout = ...) -> Coroutine[Any, Any, Message]: ...
    def _wait(self, timeout: _Timeout) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def __iter__(self) -> Self: ...
    def __next__(self) -> Message: ...
    def __aiter__(self) -> Self: ...
    def __anext__(self) -> Coroutine[Any, Any, Message]: ...

@final
class Cancellation:
    def cancel(self) -> None: ...
    def run(self, call: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...

def stats() -> list[dict[str, Any]]:
    """The counters of every stream of this process. It does not wait for their calls to end."""

def close_all() -> None: ...
def run_command(args: Sequence[str], launcher: Sequence[str]) -> int: ...
def strip_compile_prefix(name: str) -> str:
    """A tensor's name without the `_orig_mod.` components that `torch.compile` adds."""
