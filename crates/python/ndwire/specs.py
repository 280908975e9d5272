"""What a model is made of. These only carry their fields; `Client.create` checks them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


class Updater:
    """Says when a model publishes a version."""


@dataclass(frozen=True)
class Async(Updater):
    """After every update."""


@dataclass(frozen=True)
class Sync(Updater):
    """When each worker has pushed, or `patience` seconds after the first one has."""

    workers: int
    patience: float | None = None


@dataclass(frozen=True)
class SoftSync(Updater):
    """After a number of updates from anyone."""

    updates: int
    scale_by_staleness: bool = False


@dataclass(frozen=True)
class Timed(Updater):
    """Every so many seconds, if anything was pushed."""

    every: float


@dataclass(frozen=True)
class SSP(Updater):
    """After every update. A worker's read waits while it is over `staleness` pushes ahead."""

    workers: int
    staleness: int


class Rule:
    """Says how an update changes the values. A setting of None has its default."""


@dataclass(frozen=True)
class Add(Rule):
    """Adds the sum of the pass."""


@dataclass(frozen=True)
class Mean(Rule):
    """Adds the mean of the pass."""


@dataclass(frozen=True)
class Set(Rule):
    """Replaces the values. The last update of a pass wins."""


@dataclass(frozen=True)
class _Optimizer(Rule):
    lr: float | None = None
    _: KW_ONLY
    weight_decay: float | None = None


@dataclass(frozen=True, kw_only=True)
class SGD(_Optimizer):
    """As `torch.optim.SGD`."""

    momentum: float | None = None
    nesterov: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Adagrad(_Optimizer):
    """As `torch.optim.Adagrad`."""

    lr_decay: float | None = None
    initial_accumulator_value: float | None = None
    eps: float | None = None


@dataclass(frozen=True, kw_only=True)
class RMSprop(_Optimizer):
    """As `torch.optim.RMSprop`."""

    alpha: float | None = None
    eps: float | None = None
    momentum: float | None = None
    centered: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Adadelta(_Optimizer):
    """As `torch.optim.Adadelta`."""

    rho: float | None = None
    eps: float | None = None


@dataclass(frozen=True, kw_only=True)
class Adam(_Optimizer):
    """As `torch.optim.Adam`."""

    betas: tuple[float, float] | None = None
    eps: float | None = None
    amsgrad: bool | None = None


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """As `torch.optim.AdamW`."""


@dataclass(frozen=True)
class FTRL(Rule):
    """FTRL-Proximal, whose alpha is `lr`."""

    lr: float | None = None
    _: KW_ONLY
    beta: float | None = None
    l1: float | None = None
    l2: float | None = None


@dataclass(frozen=True)
class Custom(Updater, Rule):
    """An updater or a rule that a Rust program has registered in its nodes."""

    name: str
    settings: Any = field(default_factory=dict)


class Init:
    """Initial values that the nodes make.

    Random ones depend on the seed, the tensor's name and the element's index. With no seed, the
    model's name gives one.
    """


@dataclass(frozen=True)
class Zeros(Init):
    """Zeros, which take no memory until they are written."""


@dataclass(frozen=True)
class Constant(Init):
    """The same value everywhere."""

    value: complex


@dataclass(frozen=True)
class Uniform(Init):
    """Uniform between `low` and `high`."""

    low: float = 0.0
    high: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Normal(Init):
    """Normal, with standard deviation `std`."""

    mean: float = 0.0
    std: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Xavier(Init):
    """Uniform, or else normal, with variance 2 / (fan in + fan out)."""

    normal: bool = False
    seed: int | None = None


@dataclass(frozen=True)
class Kaiming(Init):
    """Uniform, or else normal, with variance 2 / fan in."""

    normal: bool = False
    seed: int | None = None


@dataclass(frozen=True)
class Tensor:
    """A tensor whose initial values need not travel.

    With `blocks`, rectangles of that many rows and columns are dealt to the nodes in turn.
    """

    shape: int | Sequence[int]
    dtype: Any = "float32"
    init: Init = field(default_factory=Zeros)
    blocks: tuple[int, int] | None = None


@dataclass(frozen=True)
class Table:
    """Rows of `row_shape` with any 64-bit ids, each made when it is first updated."""

    row_shape: int | Sequence[int]
    dtype: Any = "float32"
    init: Init = field(default_factory=Zeros)
