"""How options are declared, read from config files, layered, and checked."""

import dataclasses
import math
import tomllib
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from bspmpi.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from bspmpi.cluster.ranks import Cluster

Kind = TypeVar("Kind", bound="Options")


def option(
    default: Any,
    group: str,
    metavar: str | None,
    text: str,
    least: float = 1,
    most: float = 2**31 - 1,
    choices: tuple[str, ...] = (),
) -> Any:
    shown = {"group": group, "metavar": metavar or "|".join(choices), "help": text}
    facts = {**shown, "least": least, "most": most, "choices": choices}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=facts)
    return dataclasses.field(default=default, metadata=facts)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def chosen(label: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise UsageError(f"{label} must be one of {', '.join(choices)}, not {value!r}.")
    return value


@dataclass(frozen=True)
class Options:
    @classmethod
    def checked(cls, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
        """The values under their fields' names and in their types, less any that are None."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        found = {}
        for key, value in values.items():
            name = key.replace("-", "_")
            if name not in fields:
                raise UsageError(f"unknown option {key!r}{where}.{did_you_mean(name, fields)}")
            if value is not None:
                found[name] = _converted(
                    value, fields[name], (key + where) if where else flag(name)
                )
        return found

    def plain(self) -> dict[str, Any]:
        """The options that are set, as TOML and JSON can hold them, with absolute paths."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: str(value.absolute()) if isinstance(value, Path) else value
            for name, value in values.items()
            if isinstance(value, Path | str | int | float | tuple | dict) and value not in ((), {})
        }

    def only(self, kind: type[Kind]) -> Kind:
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})


def stated(
    kind: type[Options], cluster: "Cluster", config: str | Path | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The options given, over those of the config file, which only rank 0 need see."""
    values = cluster.from_first(lambda: read_config(Path(config))) if config else {}
    return layered(kind.checked(values, f" in {config}"), kind.checked(given))


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. `epochs` and `steps` are two ways to say one thing."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "epochs" in layer and "steps" in layer:
            raise UsageError("--epochs and --steps both set the length of the run. Give one.")
        if "epochs" in layer or "steps" in layer:
            merged = {key: value for key, value in merged.items() if key not in ("epochs", "steps")}
        settings = merged.get("set", {}) | layer.get("set", {})
        merged.update(layer, set=settings)
    return merged


def read_config(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.") from None


def kind_of(field: "dataclasses.Field[Any]") -> Any:
    """`int` for `int | None`, and `tuple` for `tuple[str, ...]`."""
    if (origin := typing.get_origin(field.type)) in (tuple, dict):
        return origin
    return (typing.get_args(field.type) or (field.type,))[0]


def _converted(value: Any, field: "dataclasses.Field[Any]", label: str) -> Any:
    kind = kind_of(field)
    if kind in (int, float):
        return _number(value, kind, field.metadata["least"], field.metadata["most"], label)
    if kind is Path and isinstance(value, str | Path) and str(value):
        return Path(value).expanduser()
    if kind is tuple and isinstance(value, str | list | tuple):
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    if kind is dict:
        return _table(value, label)
    if kind is str and isinstance(value, Path | int | float) and not field.metadata["choices"]:
        return str(value)
    if field.metadata["choices"]:
        return chosen(label, value, field.metadata["choices"])
    if kind is Any or isinstance(value, kind):
        return value
    wanted = "true or false" if kind is bool else "a path" if kind is Path else "text"
    raise UsageError(f"{label} must be {wanted}, not {value!r}.")


def _table(value: Any, label: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        texts = [value] if isinstance(value, str) else value
        if not isinstance(texts, list | tuple) or not all("=" in str(text) for text in texts):
            raise UsageError(f"{label} takes NAME=VALUE, not {value!r}.")
        value = dict(str(text).split("=", 1) for text in texts)
    return {name.strip().replace("-", "_"): item for name, item in value.items()}


def _number(value: Any, kind: Any, least: float, most: float, label: str) -> Any:
    try:
        number = kind(str(value))
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        noun = "a whole number" if kind is int else "a number"
        bound = f"at most {most:,}" if number > most else f"at least {least:g}"
        raise UsageError(f"{label} must be {noun}, {bound}, not {value!r}.")
    return number
