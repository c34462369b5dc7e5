"""The behavior of the result classes, whose fields `reports.py` declares."""

from typing import Any, get_args, get_type_hints


class Record:
    """An object of `--json`, with its fields as attributes. It prints as the command does."""

    def __init__(self, fields: dict[str, Any], text: str = "") -> None:
        self._fields, self._text = fields, text

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(name)
        value, hint = self._fields[name], get_type_hints(type(self)).get(name)
        classes = [c for c in (hint, *get_args(hint)) if type(c) is type and issubclass(c, Record)]
        if not classes or value is None:
            return value
        return (
            [classes[0](item) for item in value] if isinstance(value, list) else classes[0](value)
        )

    def __dir__(self) -> list[str]:
        return [*self._fields, *super().__dir__()]

    def to_dict(self) -> dict[str, Any]:
        """The fields, as `--json` prints them."""
        return self._fields

    def __repr__(self) -> str:
        return self._text.rstrip() or f"{type(self).__name__}({self._fields})"


class ReportRecord(Record):
    def count(self, what: str) -> int:
        """The number of changes of one kind, such as "attention"."""
        return sum(change.count for change in self.changes if change.what == what)


class VerificationRecord(Record):
    def __bool__(self) -> bool:
        """True if the verification passed."""
        return self.passed
