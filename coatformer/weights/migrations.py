"""All code that opens the files of an earlier release. Its callers see only the current format.

Format 1 predates the bound on the spatial attention. Format 2 is the current one. timm and transformers load state
dicts without this package's loader, so `models` has a load hook for the same bound.
"""

import re
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg

_GRAFTED = "Grafted and distilled from {} (Apache-2.0) on ImageNet training photos."
_GRAFTED_WITH_TEACHERS = (
    "Grafted and distilled from {}, then from convnext_pico.d1_in1k, convnext_tiny.in12k_ft_in1k and "
    "vit_small_patch14_dinov2.lvd142m (all Apache-2.0), on ImageNet training photos."
)
_N_DONOR, _T_DONOR = "convnext_atto.d2_in1k", "convnext_pico.d1_in1k"
_GROWN = "The weights of coatformer_t.{}, grown to this size. They are no more accurate than T until they are trained."
_LEGACY_T_RELEASES = [  # T's tag, the tag of S, B and L, and T's note
    ("graft_pico_in47k_research", "grown_t_research", _GRAFTED.format(_T_DONOR)),
    ("graft_pico_in79k_research", "grown_pico_in79k_research", _GRAFTED.format(_T_DONOR)),
    ("graft_pico_in79k_v2_research", "grown_pico_in79k_v2_research", _GRAFTED_WITH_TEACHERS.format(_T_DONOR)),
]
_LEGACY_TAG_NOTES = {
    "coatformer_n.distill_dinov2s_photos20k_research": (
        "Distilled from DINOv2 ViT-S/14 (Apache-2.0) on photos from ImageNet and Caltech-101."
    ),
    **{
        f"coatformer_n.graft_atto_{run}_research": _GRAFTED.format(_N_DONOR)
        for run in ("in47k", "in79k", "in79k_v2", "in79k_v3")
    },
    "coatformer_n.graft_atto_in79k_v4_research": _GRAFTED_WITH_TEACHERS.format(_N_DONOR),
    **{f"coatformer_t.{t_tag}": note for t_tag, _, note in _LEGACY_T_RELEASES},
    **{
        f"coatformer_{size}.{grown_tag}": f"{_GROWN.format(t_tag)} {note}"
        for t_tag, grown_tag, note in _LEGACY_T_RELEASES
        for size in "sbl"
    },
}
_RENAMED_OPTIMIZERS = {"Float32Muon": "BatchedMuon"}


def get_pretrained_terms(name: str) -> PretrainedCfg | None:
    """Return the `license` and `notes` of a timm name with a tag, even if only an earlier release registered it."""
    if name in timm.list_pretrained():
        return timm.get_pretrained_cfg(name)
    if name in _LEGACY_TAG_NOTES:
        return PretrainedCfg(license="research-only", notes=(_LEGACY_TAG_NOTES[name],))
    return None


def is_removed_tag(name: str) -> bool:
    return name in _LEGACY_TAG_NOTES and name not in timm.list_pretrained()


def migrate_state_dict(state_dict: MutableMapping[str, Any]) -> list[str]:
    """Add each `esa.bound` of a format-1 state dict as zeros, which disable the bound. Return the added keys."""
    if any(key.endswith("esa.bound") for key in state_dict):
        return []
    bounds = {
        key.removesuffix("global_token") + "bound": torch.zeros_like(token)
        for key, token in state_dict.items()
        if key.endswith("esa.global_token")
    }
    state_dict.update(bounds)
    return list(bounds)


def migrate_training_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Complete the weights and the `meta` of a checkpoint that training resumes from."""
    for key in checkpoint.keys() & {"state_dict", "ema_state_dict"}:
        migrate_state_dict(checkpoint[key])
    meta = checkpoint["meta"]
    meta.setdefault("fitted", False)
    meta.setdefault("flips", None)
    meta.setdefault("amp_by_default", False)
    if "start" not in meta:  # format 1 has it only in the config's source, which is searched and never executed
        match = re.search(r"(?:^load_from|\bcheckpoint) ?= ?\s*'(.+?)'", str(meta.get("cfg")), re.MULTILINE)
        meta["start"] = match[1] if match else None


def migrate_resumed_config(config: Mapping[str, Any], meta: Mapping[str, Any], overrides: Iterable[str]) -> list[str]:
    """Remove the keys that the n recipes gained in 0.4.0, if the run began without them. Return the removed keys."""
    sections = {
        "frozen_stages": config["model"].get("backbone") or {},
        "head_lr_mult": config["optim_wrapper"].get("paramwise_cfg") or {},
    }
    known_text = " ".join([str(meta.get("cfg")), *overrides])
    return [key for key, section in sections.items() if key not in known_text and section.pop(key, None) is not None]


def migrate_config(config: MutableMapping[str, Any]) -> None:
    """Update a run's saved `config.py`, or a user's config that has an earlier release's names."""
    if config.pop("schedule_is_fitted", False):
        config["resolved"] = {"iterations": None}
    optimizer = (config.get("optim_wrapper") or {}).get("optimizer") or {}
    if optimizer.get("type") in _RENAMED_OPTIMIZERS:
        optimizer["type"] = _RENAMED_OPTIMIZERS[optimizer["type"]]
    # A saved config names its initial weights in `load_from`, so the tag selects nothing any more.
    backbone = config["model"].get("backbone") or {}
    if config.get("resolved") and is_removed_tag(backbone.get("model_name", "")):
        backbone["model_name"] = backbone["model_name"].partition(".")[0]


def get_inline_dataset_record(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Format 1 stores the dataset record in the config's `own_data`, which now is the path of a JSON file."""
    record = config.get("own_data")
    return dict(record) if isinstance(record, Mapping) else None
