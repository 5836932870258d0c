"""Defaults, then a recipe, then `key=value`, merged by OmegaConf into plain dataclasses."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.config.checks import check_config
from pipeline.config.fields import as_written
from pipeline.config.recorded import follow_move, refuse_code_in, upgraded
from pipeline.config.schema import Config, sections, settings
from pipeline.errors import UserError, near_match
from pipeline.filesystem.buckets import Place, place
from pipeline.filesystem.files import read_text
from pipeline.filesystem.urls import without_secrets

RECIPES = Path(__file__).parent.parent / "conf"
# A run's config.yaml adds this section. It is passed over, so that the file also serves as a recipe.
PROVENANCE = "provenance"
_DECLARED = {key: declared for key, _, declared in settings(Config())}
_SECTIONS = {key.partition(".")[0] for key in _DECLARED}


def load_config(recipe: str, overrides: Sequence[str] = (), will_import: bool = True) -> Config:
    """`will_import` is false for a caller that only reads the settings, and runs none of the code that they name."""
    path = _recipe_path(recipe)
    tree, content, overridden = OmegaConf.structured(Config), read_yaml(path), _parsed(overrides)
    in_recipe = upgraded(dict(_dotted(content)), content.get(PROVENANCE))
    if "data.source" in overridden and "data.train" not in overridden and in_recipe.get("data.train"):
        in_recipe |= {"data.train": "", "data.val": ""}  # They would take the place of the data that was asked for.
    for key, value in in_recipe.items():
        _assign(tree, key, value, f"{path}: ")
    for key, value in overridden.items():
        _assign(tree, key, value, "")
    if "train.minutes" in overridden and "train.steps" not in overridden and tree.train.minutes:
        tree.train.steps = None  # A recipe's count of steps gives way to the user's budget.
    try:
        config = cast(Config, OmegaConf.to_object(tree))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_first_line(error)}. Give it a plain value.") from None
    config.given = frozenset(overridden if path.parent == RECIPES else overridden | in_recipe)
    check_config(config)
    if path.name == "config.yaml" and (PROVENANCE in content or path.parent.resolve() != Path.cwd()):
        if PROVENANCE in content:
            follow_move(config, path.parent, overridden.keys())
        if will_import:
            refuse_code_in(path.parent, config, config.model.plugins if "model.plugins" in overridden else [])
    return config


def _parsed(overrides: Sequence[str]) -> dict[str, Any]:
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"'{override}' is not a setting. Write key=value, such as train.epochs=10.")
        values[key] = _parse(key, text)
    return values


def as_overrides(values: Mapping[str, object]) -> list[str]:
    """Python values as the `key=value` words that `load_config` and worker processes take."""

    def plain(value: Any) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()  # NumPy's numbers

    def text(key: str, value: object) -> str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        try:
            return json.dumps(value, ensure_ascii=False, default=plain)
        except AttributeError:
            raise UserError(
                f"{key} cannot be {value!r}. Give a number, text or a list. Name code by its import path."
            ) from None

    is_text = {key for key, declared in _DECLARED.items() if declared.type is str}
    return [f"{key}={'' if value is None and key in is_text else text(key, value)}" for key, value in values.items()]


def shareable(config: Config) -> dict[str, dict[str, Any]]:
    """The config as it may be shown, saved or sent: without the secrets of its URLs."""
    return _with_texts({name: dataclasses.asdict(values) for name, values in sections(config).items()}, without_secrets)


def to_yaml(config: Config, provenance: dict[str, Any] | None = None) -> str:
    """A recipe that loads as this config, secrets aside."""
    return OmegaConf.to_yaml(
        _with_texts(shareable(config), _literal) | ({PROVENANCE: provenance} if provenance else {})
    )


def _with_texts(tree: dict[str, dict[str, Any]], change: Callable[[str], str]) -> dict[str, dict[str, Any]]:
    return {
        section: {name: change(value) if isinstance(value, str) else value for name, value in values.items()}
        for section, values in tree.items()
    }


def read_yaml(path: Place) -> dict[str, Any]:
    try:
        content = OmegaConf.to_container(OmegaConf.create(read_text(path)))
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError, AssertionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a list. A recipe maps sections to settings, as conf/quick.yaml does.")
    return {str(key): value for key, value in content.items()}


def _recipe_path(recipe: str) -> Place:
    built_in = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    if recipe not in built_in and not place(recipe).is_file():
        raise UserError(f"There is no recipe '{recipe}'. Name a YAML file, or one of {', '.join(built_in)}.")
    return built_in.get(recipe, place(recipe))


def _dotted(recipe: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, values in recipe.items():
        if section == PROVENANCE or (section in _SECTIONS and values is None):
            continue
        if isinstance(values, dict):
            yield from ((f"{section}.{name}", value) for name, value in values.items())
        else:
            yield section, values


def _parse(key: str, text: str) -> Any:
    """Text stays as typed where text is wanted: YAML would turn `007` into 7 and `no` into False."""
    wanted = _DECLARED[key].type if key in _DECLARED else str
    if wanted is str:
        return _literal(text)
    if wanted in (list[str], list[str] | dict[str, str]):
        return as_written(key, text)
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError):
        raise UserError(f"{key}: cannot read '{text}'. Write a number, a word or a list such as [416,320].") from None


def _assign(tree: DictConfig, key: str, value: Any, origin: str) -> None:
    if key not in _DECLARED:
        raise UserError(f"{origin}unknown key '{key}'. {_hint(key)}")
    if key == "data.source" and isinstance(value, list):
        value = json.dumps(list(map(str, value)), ensure_ascii=False)
    if key == "data.classes" and isinstance(value, list | dict):  # A recipe may name a class by its number.
        value = {str(old): str(new) for old, new in value.items()} if isinstance(value, dict) else list(map(str, value))
    try:
        OmegaConf.update(tree, key, value, merge=False)
    except OmegaConfBaseException as error:
        meaning = _DECLARED[key].metadata["meaning"]
        raise UserError(f"{origin}{key} cannot be {value!r}: {_first_line(error)}. Expected: {meaning}.") from None


def _hint(key: str) -> str:
    """Names are compared without their section, which would make any two keys of a section look alike."""
    section, _, name = key.rpartition(".")
    in_section = [known for known in _DECLARED if known.startswith(f"{section}.")]
    same_name = [known for known in _DECLARED if known.endswith(f".{name}")]
    by_name = {known.partition(".")[2]: known for known in in_section or _DECLARED}
    if same_name:
        return f"Did you mean '{near_match(key, same_name) or same_name[0]}'?"
    if match := near_match(name, by_name):
        return f"Did you mean '{by_name[match]}'?"
    if in_section:
        return f"The {section} section has {', '.join(by_name)}."
    return f"A key is section.name, and the sections are {', '.join(sorted(_SECTIONS))}."


def _literal(text: str) -> str:
    """Escaped, since OmegaConf would read `${...}` as a reference."""
    return re.sub(r"(\\*)(\$\{)", r"\1\1\\\2", text)


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0].rstrip(".")
