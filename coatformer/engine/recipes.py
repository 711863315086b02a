"""Finding, loading and serializing configs."""

import ast
import contextlib
import re
from pathlib import Path
from pprint import pformat
from typing import Any

from mmengine.config import Config

from ..errors import UsageError, format_list, format_suggestion
from ..runtime.resources import find_shipped_directory
from ..weights.migrations import migrate_config

DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")
RECIPES = find_shipped_directory("configs")


def list_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.py"))


def load_recipe(recipe: str | Path) -> Config:
    """Load a config file, or the shipped recipe of that name, such as `classify_coatformer_n` or `heads/fcos`."""
    path = Path(recipe)
    if not path.is_file():
        shipped = {file.relative_to(RECIPES).with_suffix("").as_posix(): file for file in RECIPES.rglob("*.py")}
        if (name := path.as_posix().removeprefix("configs/").removesuffix(".py")) not in shipped:
            hint = (
                format_suggestion(path.stem, list_recipes()) or f" The recipes are {format_list(list_recipes(), 99)}."
            )
            raise UsageError(f"unknown recipe {recipe}: it is neither a file nor a shipped recipe.{hint}")
        path = shipped[name]
    try:
        config = Config.fromfile(path).to_dict()
        if "model" not in config:
            raise UsageError(f"{path} is not a recipe: it defines no model")
        migrate_config(config)
    except UsageError:
        raise
    except Exception as error:  # a config is Python, and can raise anything
        raise UsageError(f"cannot read the recipe {path}: {type(error).__name__}: {error}") from error
    # Formatting a config takes a second, and mmengine would do it for every checkpoint.
    return Config(config, filename=str(path), format_python_code=False)


def find_literal_values(cfg: Config, key: str) -> list[Any]:
    """Return the literals that the config's own file, and not a base, assigns to `key`. Tuples become lists."""
    value_nodes: list[ast.expr] = []
    for node in ast.walk(ast.parse(Path(cfg.filename).read_bytes() if cfg.filename else "")):
        match node:
            case ast.keyword(arg=name) | ast.Assign(targets=[ast.Attribute(attr=name)]) if name == key:
                value_nodes.append(node.value)
            case ast.Dict(keys=names, values=nodes):
                value_nodes += [
                    item
                    for name_node, item in zip(names, nodes, strict=True)
                    if getattr(name_node, "value", None) == key
                ]
    values = []
    for value_node in value_nodes:
        with contextlib.suppress(ValueError):  # it is an expression
            values.append(ast.literal_eval(value_node))
    return [list(value) if isinstance(value, tuple) else value for value in values]


def format_config(cfg: Config) -> str:
    """Return `cfg` as Python source. mmengine expands {{...}} even inside strings, so those braces are escaped."""
    text = "".join(f"{key} = {pformat(value, width=120, sort_dicts=False)}\n" for key, value in cfg.to_dict().items())
    return re.sub(r"\{(?=\{)", r"\\x7b", text)
