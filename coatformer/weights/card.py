"""A model directory's README.md, which is its page on the Hub. It names no directory, file or person."""

import re

from huggingface_hub import ModelCardData
from timm.models import PretrainedCfg

from ..errors import format_list
from .migrations import get_pretrained_terms
from .origin import UNNAMED
from .spec import KINDS, ModelSpec

MODEL_URI_PLACEHOLDER = "hf-hub:OWNER/NAME"
"""What `publish` replaces with the real one."""

CLASS_METRIC_PREFIXES = ("precision/", "recall/")
"""A detector has a metric with each of these before the name of each class that occurs."""

_MAX_LISTED_CLASSES = 100
_RESEARCH_ONLY = "research-only"
_METRIC_DESCRIPTIONS = {"similarity": " (cosine to the teacher's features)", "agreement": " (with the teacher's class)"}


def create_model_card(spec: ModelSpec, metrics: dict[str, float]) -> str:
    """Describe the model's origin, metrics and usage."""
    header = ModelCardData(
        pipeline_tag=KINDS[spec.kind].hub_task, library_name="timm" if spec.is_timm else None, tags=["coatformer"]
    )
    if any(_get_pretrained_cfg(name).license == _RESEARCH_ONLY for name in spec.origin.sources):
        header.license, header.license_name = "other", _RESEARCH_ONLY  # the Hub's way to give a licence that it lacks
    paragraphs = [f"---\n{header.to_yaml()}\n---", *_format_introduction(spec), *_format_origin(spec)]
    if metrics:
        paragraphs += ["## Results", _format_overall_results(metrics), *_format_class_results(spec, metrics)]
    return "\n\n".join([*paragraphs, *_format_usage(spec)]) + "\n"


def _format_overall_results(metrics: dict[str, float]) -> str:
    rows = (
        f"| `{name}`{_METRIC_DESCRIPTIONS.get(name, '')} | {value:.1f} |"
        for name, value in metrics.items()
        if not name.startswith(CLASS_METRIC_PREFIXES)
    )
    return "\n".join(["| on its own validation split | score, in percent |", "|---|---|", *rows])


def _format_class_results(spec: ModelSpec, metrics: dict[str, float]) -> list[str]:
    rows = [
        f"| {_escape_markdown(name)} | {threshold:.2f} | {metrics[f'precision/{name}']:.1f} "
        f"| {metrics[f'recall/{name}']:.1f} |"
        for name, threshold in zip(spec.labels.names[:_MAX_LISTED_CLASSES], spec.thresholds or (), strict=False)
        if f"recall/{name}" in metrics
    ]
    return ["\n".join(["| class | threshold | precision | recall |", "|---|---|---|---|", *rows])] if rows else []


def _format_introduction(spec: ModelSpec) -> list[str]:
    if not spec.labels.names:
        return [f"# {spec.architecture}", f"A `{spec.architecture}` backbone, with no classifier."]
    captions = [_escape_markdown(spec.get_caption(name)) for name in spec.labels.names]
    return [
        f"# {spec.kind}_{spec.architecture}",
        f"A {spec.task} model with a `{spec.architecture}` backbone.",
        f"Classes ({len(captions)}): {format_list(captions, _MAX_LISTED_CLASSES)}.",
    ]


def _format_origin(spec: ModelSpec) -> list[str]:
    origin, paragraphs = spec.origin, []
    if origin.images:
        start = f"`{origin.start}`" if origin.start else "random weights"
        start = "other stored weights" if origin.start == UNNAMED else start
        paragraphs += [
            "## Training",
            f"Trained with the `coatformer` package on {origin.images:,} images, from {start}.",
        ]
    if origin.teacher:
        teacher = "another stored model" if origin.teacher == UNNAMED else f"`{origin.teacher}`"
        paragraphs.append(f"It learnt the {'answers' if spec.labels.names else 'features'} of {teacher}.")
    terms = "\n".join(f"- {_format_terms(name)}" for name in origin.sources)
    if not origin.images:
        return [*paragraphs, "## Terms", terms or "They are those of the model that it was copied from."]
    inherited = f", and those of the weights that went into it:\n\n{terms}" if terms else "."
    return [*paragraphs, "## Terms", f"The terms of its training images apply{inherited}"]


def _get_pretrained_cfg(name: str) -> PretrainedCfg:
    return get_pretrained_terms(name) or PretrainedCfg()


def _format_terms(name: str) -> str:
    if name == UNNAMED:
        return "Weights from another program or repository: see their own card."
    pretrained_cfg = _get_pretrained_cfg(name)
    return " ".join([f"`{name}`: {pretrained_cfg.license or 'see its own card'}.", *(pretrained_cfg.notes or ())])


def _format_usage(spec: ModelSpec) -> list[str]:
    command = f"predict {MODEL_URI_PLACEHOLDER} photos/ --out results/"
    if not spec.labels.names:
        command = f"train RECIPE --data my_folder --weights {MODEL_URI_PLACEHOLDER}"
    requirements = "the `coatformer` package installed"
    if spec.needs_config:
        command, requirements = f"{command} --config config.py", f"{requirements}, and the config that trained it"
    paragraphs = ["## Use", f"With {requirements}:", f"```sh\ncoatformer {command}\n```"]
    if spec.is_timm:
        code = (
            f'import timm\nimport coatformer\n\nmodel = timm.create_model("{MODEL_URI_PLACEHOLDER}", pretrained=True)'
        )
        paragraphs.append(f"```python\n{code}\n```")
    return [*paragraphs, "A copy on disk is `local-dir:FOLDER`."]


def _escape_markdown(name: str) -> str:
    """Markdown takes a backslash before any ASCII punctuation as that character and nothing more."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(name.split()))
