"""From MODEL and its own options to a `Model`."""

import inspect
import tomllib
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from bspmpi import plugins
from bspmpi.errors import UsageError, did_you_mean
from bspmpi.loaders.info import DataInfo
from bspmpi.model import Model
from bspmpi.models import ZOO

_NOUNS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list, such as [1, 2]",
    list: "a list, such as [1, 2]",
}


class Builder:
    """The options are the `build` function's parameters, after the data."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        self._label = model if isinstance(model, str) else "the model"
        self._build = _find(model)
        parameters = list(inspect.signature(self._build).parameters.values())
        if not parameters:
            raise UsageError(f"{self._label}'s function must take the data: def build(data).")
        self.options = {
            x.name: x for x in parameters[1:] if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        }
        takes_any = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
        for name in settings:
            if name not in self.options and not takes_any:
                raise UsageError(
                    f"{self._label} has no option {name!r}.{did_you_mean(name, self.options)} "
                    f"It has: {', '.join(self.options) or 'none'}."
                )
        for name, parameter in self.options.items():
            if parameter.default is parameter.empty and name not in settings:
                raise UsageError(f"{self._label} needs --set {name}=VALUE.")
        self.settings = {
            name: _typed(name, value, self.options.get(name)) for name, value in settings.items()
        }

    def __call__(self, data: DataInfo) -> Model:
        model = self._build(data, **self.settings)
        if not isinstance(model, Model):
            raise UsageError(
                f"{self._label} gave a {type(model).__name__}, not a bspmpi.Model. "
                "Wrap a Flax module in bspmpi.classifier."
            )
        return model


def _find(model: Any) -> Any:
    build = model
    if isinstance(model, str):
        if model not in ZOO and ":" not in model and not plugins.names_a_file(model):
            raise UsageError(
                f"unknown model {model!r}.{did_you_mean(model, ZOO)} The zoo has: "
                f"{', '.join(ZOO)}. Give your own as path/to/file.py or package.module:function."
            )
        build = plugins.load(ZOO.get(model, model), default_name="build")
    if isinstance(build, Model):
        return lambda _: build
    if not callable(build):
        raise UsageError(f"{model} is not a function from bspmpi.DataInfo to a bspmpi.Model.")
    return build


def _typed(name: str, given: Any, parameter: inspect.Parameter | None) -> Any:
    """Text is read as a TOML value, unless the parameter takes text."""
    kind, value = _kind(parameter) if parameter else None, given
    if isinstance(given, str) and kind is not str:
        for text in (given, given.lower(), f"[{given}]" if kind in (tuple, list) else ""):
            with suppress(tomllib.TOMLDecodeError):
                value = tomllib.loads(f"value = {text}")["value"]
                break
        value = value if _is_plain(value) else given
    if not _is_plain(value):
        raise UsageError(f"--set {name} must be a number, text or a list, so that it can be saved.")
    if kind in (tuple, list):
        return kind(value if isinstance(value, tuple | list) else _refuse(name, kind, given))
    if kind is float and type(value) is int:
        return float(value)
    # A default of 0 says no more than that the value is a number.
    widens = kind is int and type(value) is float and parameter and parameter.default == 0
    return value if kind in (None, type(value)) or widens else _refuse(name, kind, given)


def _refuse(name: str, kind: Any, given: Any) -> Any:
    raise UsageError(f"--set {name} must be {_NOUNS[kind]}, not {given!r}.")


def _kind(parameter: inspect.Parameter) -> Any:
    hint = parameter.annotation
    members = [x for x in typing.get_args(hint) if x is not type(None)]
    optional = members if len(members) == 1 and type(None) in typing.get_args(hint) else []
    kinds = [typing.get_origin(x) or x for x in (hint, *optional)]
    return next((kind for kind in (*kinds, type(parameter.default)) if kind in _NOUNS), None)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)
