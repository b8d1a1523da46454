"""Checking a request. A field is honoured, cannot change the result, or is refused by name."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

Json = dict[str, Any]
_Item = TypeVar("_Item")
# pydantic would describe every bad item, at a thousand times the size of the body.
List = Annotated[list[_Item], Field(fail_fast=True)]
BY_TYPE = Field(discriminator="type")
# A body may be large for its images. Each value, however short, takes about 100 bytes to hold.
MOST_VALUES = 2**20


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Fields(BaseModel):
    """An object of a request. A null stands for a field that is left out."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    # Other servers' names for a field.
    SPELLINGS: ClassVar[dict[str, str]] = {}
    # Fields that cannot change the result, whatever their value. Any object may mark a cache.
    IGNORED: ClassVar[set[str]] = {"cache_control", "prompt_cache_breakpoint"}
    # The values with which a field asks for nothing.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}

    @classmethod
    def _is_echoed(cls, given: Json) -> bool:
        """Whether we wrote the object. SDKs send it back with whatever they have added."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        is_echoed, kept = cls._is_echoed(given), Json()
        for key, value in given.items():
            name = cls.SPELLINGS.get(key) or key
            if value is None or value in cls.NEUTRAL.get(name, ()):
                continue
            if name in known:
                if kept.setdefault(name, value) is not value and kept[name] != value:
                    raise ValueError(f"{name} and {key}, its other spelling, differ. Send one")
            elif name in cls.NEUTRAL or not (is_echoed or name in cls.IGNORED):
                # One suffices to refuse the object, however many there are.
                return {each: given[each] for each in known & given.keys()} | {key: value}
        return kept


class Echoed(Fields):
    @classmethod
    def _is_echoed(cls, given: Json) -> bool:
        return True


def as_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(as_json, value))
    is_model = isinstance(value, BaseModel)
    return value.model_dump(exclude_none=True, by_alias=True) if is_model else value


Request = TypeVar("Request", bound=Fields)
_PROBLEMS = {
    "extra_forbidden": "This server does not support it",
    "model_type": "Input should be an object",
}


def _problem(error: Any) -> str:
    if error["type"] == "union_tag_invalid":
        tag, known = error["ctx"]["tag"], error["ctx"]["expected_tags"]
        return f"This server does not support the type '{tag:.64}', but only {known}"
    return _PROBLEMS.get(error["type"], str(error["msg"]).removeprefix("Value error, "))


def validate(kind: type[Request], fields: Any) -> Request:
    try:
        return kind.model_validate(fields)
    except ValidationError as invalid:
        # Of a union's alternatives, the one that got furthest says most.
        error = max(
            invalid.errors(),
            key=lambda each: (
                len(each["loc"]),
                each["type"] in _PROBLEMS,
                each["type"] != "missing",
            ),
        )
        path = [str(part)[:64] for part in error["loc"] if "[" not in str(part)]
        message = f"{'.'.join(path) or 'The body'}: {_problem(error)}."
        raise ApiError(400, message, path[0] if path else None) from None


def parse(kind: type[Request], body: bytes) -> Request:
    if len(body) > MOST_VALUES and sum(map(body.count, b",[{")) > MOST_VALUES:
        raise ApiError(413, f"The body may have {MOST_VALUES} commas and opening brackets at most.")
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as invalid_json:
        raise ApiError(400, f"The body: Invalid JSON: {invalid_json}.") from None
    return validate(kind, fields)
