"""Opening the model that a MODEL argument names, and writing a model directory."""

import json
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save
from timm.data import ImageNetInfo, infer_imagenet_subset

from ..data.description import Labels
from ..errors import UsageError
from ..models import VARIANTS, format_no_weights_message
from ..models.packing import unpack
from ..runtime.atomic import write_files
from . import hub
from .card import create_model_card
from .checkpoints import StateDict, extract_backbone, extract_state_dict, read_checkpoint, strip_prefix
from .hub import CARD, CONFIG, WEIGHTS
from .migrations import is_removed_tag, migrate_state_dict
from .onnx_network import read_exported_spec
from .origin import UNNAMED, Origin
from .spec import CLASSIFIER_PREPROCESSING, ModelSpec

SPEC_KEY = "coatformer"
"""Where in a checkpoint's `meta` its `ModelSpec` is."""


@dataclass
class StoredModel:
    source: str
    state_dict: StateDict
    spec: ModelSpec | None
    """None for a checkpoint that another program wrote."""
    name: str = UNNAMED
    """The timm name, with its tag, of pretrained weights."""
    card: Path | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    """The `meta` of an mmengine checkpoint."""
    uri: str = ""
    """The MODEL argument that opens it from any working directory."""
    onnx_path: Path | None = None
    """The ONNX file, where it is one. Its weights are then not in `state`."""
    migrated_keys: list[str] = field(default_factory=list)
    """The keys of `state` that a migration added."""

    def require_spec(self) -> ModelSpec:
        if self.spec is None:
            raise UsageError(
                f"{self.source} holds weights, but not the classes and preprocessing of a whole model. Pass it to "
                "`train` as --weights, or name its config with --config."
            )
        return self.spec

    @property
    def sources(self) -> list[str]:
        """The weights whose terms pass on to a model that learns from this one."""
        origin = self.spec.origin if self.spec else Origin()
        return origin.sources if origin.images or origin.sources else [UNNAMED]

    @property
    def has_masks(self) -> bool:
        """False for a two-stage detector that was trained on boxes alone."""
        return not strip_prefix(self.state_dict, "roi_head.") or bool(
            strip_prefix(self.state_dict, "roi_head.mask_head.")
        )

    def require_rgb_spec(self) -> ModelSpec:
        spec = self.require_spec()
        if spec.model_args.get("in_chans", 3) != 3:
            raise UsageError(f"{self.source} has in_chans={spec.model_args['in_chans']}, and images are read as RGB")
        return spec

    def require_buildable_spec(self) -> ModelSpec:
        """Return the spec, if it suffices to build a model for RGB images."""
        if (spec := self.require_rgb_spec()).needs_config:
            raise UsageError(
                f"{self.source} has heads that only its config can build. A config is Python, so it runs only when "
                "you name it: pass --config RUN/config.py to `test` or `predict`."
            )
        return spec

    def require_head(self) -> None:
        if self.spec:
            self.spec.require_head(self.source)


def open_model(model: str | Path, allow_onnx: bool = False) -> StoredModel:
    """Open a run directory, a model directory, a checkpoint file, a Hub repository, or a timm name's weights."""
    if str(model).startswith(hub.PREFIX):
        return replace(_open_directory(hub.download(str(model).removeprefix(hub.PREFIX)), str(model)), uri=str(model))
    path = Path(str(model).removeprefix("local-dir:")).expanduser()
    if path.name == WEIGHTS and _is_model_config(path.with_name(CONFIG)):
        path = path.parent
    if path.suffix == ".onnx" and path.is_file():
        if not allow_onnx:
            raise UsageError(
                f"{path} is an exported file, which only `predict` and `test` take. Name the model that it came from."
            )
        return _open_exported(path)
    if path.exists():
        directory = path / "model" if (path / "model").is_dir() else path
        stored = (
            _open_directory(directory, str(directory))
            if path.is_dir()
            else parse_checkpoint(read_checkpoint(path), path)
        )
        return replace(stored, uri=str(path.absolute()))
    if timm.is_model(str(model)):
        return _open_pretrained(str(model))
    raise UsageError(
        f"{model} is not a run directory, a model directory, a checkpoint file, a timm name or hf-hub:OWNER/NAME"
    )


def has_pretrained_weights(name: str) -> bool:
    if is_removed_tag(name):
        raise UsageError(
            f"this release no longer includes the weights {name}. Name the current ones as {name.partition('.')[0]}, "
            "with --weights if a saved config names the old ones."
        )
    try:
        pretrained_cfg = timm.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag
        raise UsageError(str(error)) from error
    return pretrained_cfg is not None and pretrained_cfg.has_weights


def save_model_directory(directory: Path, spec: ModelSpec, state: StateDict, metrics: dict[str, float]) -> None:
    if spec.is_timm:
        state = extract_backbone(state)[0]  # as timm names them
    weights = save({key: value.cpu().contiguous().clone() for key, value in state.items()})  # some heads share tensors
    weights_path, card_path = directory / WEIGHTS, directory / CARD
    contents = {directory / CONFIG: (json.dumps(spec.to_json(), indent=2) + "\n").encode()}
    # The card of unchanged weights is kept, with its author's additions.
    if not (card_path.is_file() and weights_path.is_file() and weights_path.read_bytes() == weights):
        contents |= {
            weights_path: weights,
            card_path: create_model_card(spec, metrics).encode(errors="backslashreplace"),
        }
    write_files(contents)


def parse_checkpoint(checkpoint: dict[str, Any], path: Path) -> StoredModel:
    """`checkpoint` is the content of the file `path`."""
    state_dict, wrapper_key = extract_state_dict(checkpoint)
    meta = checkpoint["meta"] if isinstance(checkpoint.get("meta"), dict) else {}
    spec = ModelSpec.from_json(meta[SPEC_KEY], str(path)) if meta.get(SPEC_KEY) else None
    source = f"{path} ({wrapper_key})" if wrapper_key else str(path)
    state_dict = unpack(state_dict)
    return StoredModel(source, state_dict, spec, meta=meta, migrated_keys=migrate_state_dict(state_dict))


def _is_model_config(config: Path) -> bool:
    return config.is_file() and b'"format_version"' in config.read_bytes()


def _open_exported(path: Path) -> StoredModel:
    import onnx  # training needs none
    from google.protobuf.message import DecodeError

    try:
        metadata = {entry.key: entry.value for entry in onnx.load(path, load_external_data=False).metadata_props}
    except DecodeError:
        metadata = {}
    return StoredModel(str(path), {}, read_exported_spec(path, metadata), onnx_path=path)


def _open_directory(directory: Path, source: str) -> StoredModel:
    config, weights, card = directory / CONFIG, directory / WEIGHTS, directory / CARD
    if not (config.is_file() and weights.is_file()):
        unfinished = " Name one of its checkpoints, or train it with --resume, which writes them after a validation."
        advice = unfinished if any(directory.glob("*.pth")) else " timm writes those with safe_serialization=True."
        raise UsageError(f"{directory} holds no model: that takes {CONFIG} and {WEIGHTS}.{advice}")
    try:
        content = json.loads(config.read_bytes())
    except ValueError as error:
        raise UsageError(f"{source}/{CONFIG} is not valid JSON: {error}") from error
    spec = ModelSpec.from_json(content, f"{source}/{CONFIG}")
    state_dict = unpack(read_checkpoint(weights))
    migrated_keys = migrate_state_dict(state_dict)
    return StoredModel(source, state_dict, spec, card=card if card.is_file() else None, migrated_keys=migrated_keys)


def _open_pretrained(name: str) -> StoredModel:
    if not has_pretrained_weights(name):
        is_coatformer = name.partition(".")[0] in VARIANTS
        raise UsageError(
            format_no_weights_message(name) if is_coatformer else f"timm has no pretrained weights for {name}"
        )
    is_packaged = timm.get_pretrained_cfg_value(name, "file")
    with nullcontext() if is_packaged else hub.translate_hub_errors(f"fetch the weights of {name}"):
        network: Any = timm.create_model(name, pretrained=True)
    pretrained_cfg, subset = network.pretrained_cfg, infer_imagenet_subset(network)
    names = (
        ImageNetInfo(subset).label_names()
        if subset
        else pretrained_cfg.get("label_names") or range(network.num_classes)
    )
    preprocessing = {key: pretrained_cfg[key] for key in CLASSIFIER_PREPROCESSING}
    labels, tagged_name = (
        Labels([str(name) for name in names]),
        f"{pretrained_cfg['architecture']}.{pretrained_cfg['tag']}",
    )
    kind = "classify" if labels.names else "backbone"
    spec = ModelSpec(kind, pretrained_cfg["architecture"], labels, preprocessing, origin=Origin(sources=[tagged_name]))
    return StoredModel(name, network.state_dict(), spec, tagged_name, uri=tagged_name)
