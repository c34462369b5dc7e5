"""Results as objects. Their attributes are the fields of `--json`, and they print as the command does."""

from typing import Any, get_args, get_type_hints


class Record:
    """A JSON object with typed attributes."""

    def __init__(self, fields: dict[str, Any], text: str = "") -> None:
        self._fields, self._text = fields, text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        value, hint = self._fields[name], get_type_hints(type(self)).get(name)
        kinds = [k for k in (hint, *get_args(hint)) if type(k) is type and issubclass(k, Record)]
        if not kinds or value is None:
            return value
        return [kinds[0](item) for item in value] if isinstance(value, list) else kinds[0](value)

    def __dir__(self) -> list[str]:
        return [*self._fields, *super().__dir__()]

    def to_dict(self) -> dict[str, Any]:
        """The fields, as `--json` prints them."""
        return self._fields

    def __repr__(self) -> str:
        return self._text.rstrip() or f"{type(self).__name__}({self._fields})"


class Change(Record):
    what: str
    count: int


class Left(Record):
    """Nodes that were left alone for one reason."""

    what: str
    reason: str
    names: list[str]


class LayerSize(Record):
    name: str
    bytes_before: int
    bytes_after: int


class Output(Record):
    """How far one output is from the original's. An error of None is infinite."""

    name: str
    passed: bool
    relative_error: float | None
    cosine: float
    kl: float | None
    top1: float | None


class Layer(Record):
    node: str
    op: str
    value: str
    relative_error: float | None


class Verification(Record):
    """True if it passed."""

    passed: bool
    verdict: str
    runs: list[str]
    outputs: list[Output]
    first_divergence: Layer | None
    layers: list[Layer]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.passed


class Report(Record):
    """What has been done to a model since it was loaded."""

    input: str | None
    output: str | None
    bytes_before: int
    bytes_after: int | None
    nodes_before: int
    nodes_after: int
    level: int
    target: str
    seconds: float
    changes: list[Change]
    left: list[Left]
    kept_in_float: list[str]
    layers: list[LayerSize]
    notes: list[str]
    verification: Verification | None

    def count(self, what: str) -> int:
        """How often a change such as "attention" was made."""
        return sum(change.count for change in self.changes if change.what == what)


class Failure(Record):
    file: str
    error: str


class FolderReport(Record):
    """A graph that fails is listed in `failures`, and the others are still written."""

    models: list[Report]
    failures: list[Failure]
    copied: list[str]
    skipped: list[str]


class Port(Record):
    name: str
    type: str
    shape: list[str] | None


class Cache(Record):
    """An output that is fed back as an input. If it does not grow, the first step's is kept."""

    output: str
    input: str
    grows: bool


class Weight(Record):
    name: str
    type: str
    shape: list[int]
    bytes: int


class Inspection(Record):
    bytes: int
    ir_version: int
    opsets: dict[str, int]
    oldest_onnxruntime: str | None
    inputs: list[Port]
    outputs: list[Port]
    caches: list[Cache]
    nodes: int
    operators: dict[str, int]
    largest_weights: list[Weight]
    bytes_by_kind: dict[str, int]


class Timed(Record):
    name: str
    load_seconds: float
    milliseconds: list[float]


class Benchmark(Record):
    """Each model has one time for each of `runs`."""

    threads: int
    runs: list[str]
    models: list[Timed]
