"""Generation of a validation split, and the record that identifies a model's training images.

The split follows from the images' content, so it is the same on every machine, in every process, and after the
directory is moved. Stored runs rely on that: a change to which images are held out needs a new `VERSION`.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import pluralize
from .copies import find_copies, get_source_id
from .description import DataSet, Sample
from .inspection import inspect_samples
from .listing import group_by_key

SEED = 0
FRACTION = 0.2
# Version 1, whose records have no "version", held out an image of every class, whatever the total. Up to version 2,
# the readers assigned some directories and CSV rows to other splits.
VERSION = 3
_SAMPLE_HASH_COUNT = 32
_MAX_RECORDED_IMAGES, _HASH_DIGITS = 100_000, 10  # about a megabyte

SplitRecord = dict[str, Any]
Group = list[Sample]


def compute_fingerprint(samples: list[Sample]) -> str:
    return hashlib.sha256("".join(sorted(sample.digest for sample in samples)).encode()).hexdigest()


def build_split_record(data: DataSet, inherited: Iterable[str] = ()) -> SplitRecord:
    """Record the images of `data`. `inherited` has the hashes of further images that count as trained on."""
    digests = sorted({sample.digest for sample in data.train})
    hashes = sorted({digest[:_HASH_DIGITS] for digest in (*digests, *inherited)})
    return {
        "version": VERSION,
        "fingerprint": compute_fingerprint(data.train + data.val),
        "held_out": compute_fingerprint(data.val),
        # If `trained` would be too long, these still identify a directory that has gained or lost some images.
        "witnesses": digests[:_SAMPLE_HASH_COUNT],
        "trained": " ".join(hashes) if len(digests) <= _MAX_RECORDED_IMAGES else None,
    }


def was_split_for(data: DataSet, split: SplitRecord | None) -> bool:
    """Whether `data` is the unsplit directory from which `split` was generated."""
    return bool(split and "seed" in split and not data.val and split["fingerprint"] == compute_fingerprint(data.train))


def record_inherited_images(data: DataSet, ancestors: Sequence[SplitRecord]) -> None:
    """Set `data.split` for a distillation, whose held-out images only compare it with its teacher, and so are kept."""
    inherited = {value for record in ancestors for value in _find_trained_hashes(data, record)}
    unseen = [sample for sample in data.val if _get_hash(sample) not in inherited]
    indices = _to_indices(unseen, data.train + data.val)
    data.split = build_split_record(data, inherited) | {"held_out_indices": indices}


def split_data_set(data: DataSet, previous: SplitRecord | None, ancestors: Sequence[SplitRecord] = ()) -> None:
    """Make `data.val` a validation split without any image that was or will be trained on, and set `data.split`.

    Args:
        previous: the record of the run that is resumed.
        ancestors: the records of the models that a new run learns from.
    """
    records = [previous] if previous else ancestors
    inherited = {value for record in records for value in _find_trained_hashes(data, record)}
    copies = {digest[:_HASH_DIGITS] for digest in find_copies(data.root, data.val, data.train)}
    excluded = inherited | copies
    data.split = build_split_record(data, excluded)  # of the directory as it is, which is how evaluation identifies it
    if seen := [sample for sample in data.val if _get_hash(sample) in excluded]:
        data.split["copy_indices"] = _to_indices(seen, data.val)
        data.val = [sample for sample in data.val if _get_hash(sample) not in excluded]
        are_copies = copies.issuperset(map(_get_hash, seen))
        reason = "copies of training images" if are_copies else "the initial weights were trained on them"
        data.notes.append(
            f"Not used ({reason}): {pluralize(len(seen), 'validation image')} "
            f"({data.format_paths((sample.path for sample in seen), 3)})."
        )
    if not data.val and not data.problems:
        hold_out_validation(data, previous, inherited)


def hold_out_validation(data: DataSet, previous: SplitRecord | None = None, inherited: Set[str] = frozenset()) -> None:
    """Move about a fifth of `data.train` to `data.val`, with the parameters of the `previous` split if there is one.

    No image whose hash is in `inherited` is moved.
    """
    parameters = (
        previous if previous and "seed" in previous else {"seed": SEED, "fraction": FRACTION, "version": VERSION}
    )
    samples, extras = data.train, {key: parameters[key] for key in ("seed", "fraction")}
    val = _choose_held_out(samples, data.task, parameters)
    if is_constrained := any(_get_hash(sample) in inherited for sample in val):
        val = _choose_held_out(samples, data.task, parameters, inherited)
        extras["held_out_indices"] = _to_indices(val, samples)
    held_out = {sample.digest for sample in val}
    others = [sample for sample in samples if sample.digest not in held_out]
    # Copies must not stay in training. Stored indices include them, and splits of earlier versions ignore them.
    is_stored = "held_out_indices" in parameters and parameters["fingerprint"] == compute_fingerprint(samples)
    if parameters.get("version", 1) > 2 and not is_stored and (copies := find_copies(data.root, others, val)):
        val = [sample for sample in samples if sample.digest in held_out or sample.digest in copies]
        others = [sample for sample in others if sample.digest not in copies]
        extras["held_out_indices"] = _to_indices(val, samples)
    if not val or not others:
        data.problems.append(
            "no image is left to validate on: the initial weights were trained on them, so the score would be too "
            "high. Add images that they were not trained on, such as their validation split, or pass other --weights."
            if is_constrained
            else "there is no validation split, and no image can be held out for one: each is the only one of its "
            "class (copies of an image count as one). Add images, or a directory named 'val'."
        )
        return
    data.train, data.val = others, val
    data.split = build_split_record(data, inherited) | extras
    constraint = ", from those that the initial weights were not trained on" if is_constrained else ""
    data.notes.append(
        f"There is no validation split, so {len(val)} of the {len(samples)} images are held out{constraint}."
    )


def select_evaluation_samples(data: DataSet, split: SplitRecord | None, list_images: Callable[[], list[Path]]) -> None:
    """Set `data.val` to the images that a model with the record `split` was not trained on, and add a note.

    `list_images` returns all images of the directory. Copies of those that were trained on are left out too.
    """
    trained, is_complete = _get_trained_digests(split)
    if split and was_split_for(data, split) and not is_complete:
        hold_out_validation(data, split)
        if compute_fingerprint(data.val) != split["held_out"]:
            data.problems.append(
                "the model was trained on these images, but their labels have changed since, so its held-out part "
                "cannot be told from the rest. Score it on the directory as it was, or on other images."
            )
        data.notes[-1] = f"The model was trained on this directory. Scoring only its {len(data.val)} held-out images."
        return
    has_split, samples = bool(data.val), data.val or data.train
    is_own_split = bool(split and compute_fingerprint(samples) == split["held_out"])
    if split and is_own_split:
        trained |= _get_hashes_at(split.get("copy_indices", ()), samples)
    elif split and "witnesses" not in split:
        data.notes.append("A published or exported model has no list of its training images, so none can be left out.")
    elif split and compute_fingerprint([s for s in samples if _get_hash(s) not in trained]) != split["held_out"]:
        inspect_samples(replace(data, problems=[]), images := list(map(Sample, list_images() if is_complete else ())))
        originals = [image for image in images if _get_hash(image) in trained]
        trained |= {digest[:_HASH_DIGITS] for digest in find_copies(data.root, samples, originals)}
    trained_names = [data.get_relative_name(sample.path) for sample in samples if _get_hash(sample) in trained]
    data.train, data.val = [], [sample for sample in samples if _get_hash(sample) not in trained]
    if trained_names and not ((is_complete or is_own_split) and data.val):
        description = "all of these images" if is_complete else f"some of these images, such as {trained_names[0]}"
        data.problems.append(
            f"the model was trained on {description}, so the score would be too high. Score it on the directory as "
            "it was in training, or on other images."
        )
    elif split and trained_names and compute_fingerprint(data.val) == split["held_out"]:
        data.notes.append(f"The model was trained on this directory. Scoring only its {len(data.val)} held-out images.")
        return
    elif trained_names:
        data.notes.append(f"Left out: {pluralize(len(trained_names), 'image')} that the model was trained on.")
    if has_split:
        description = "validation" if data.evaluation_split == "val" else data.evaluation_split
        data.notes.append(f"Scoring the {description} split: {len(data.val)} images.")
    else:
        description = "all" if len(data.val) == len(samples) else "the other"
        data.notes.append(f"Scoring {description} {len(data.val)} images: there is no separate validation split.")


def select_training_samples(data: DataSet, split: SplitRecord | None) -> None:
    """Set `data.val` to the training split, without the images that a model with the record `split` held out."""
    unseen = replace(data, notes=[], problems=[])
    if was_split_for(data, split):
        select_evaluation_samples(unseen, split, list)
    held_out = {sample.path for sample in unseen.val}
    data.train, data.val = [], [sample for sample in data.train if sample.path not in held_out]
    data.notes.append(
        f"Scoring the training split: {len(data.val)} images. For a model that was trained on them, the scores are "
        "too high."
    )


def _get_trained_digests(split: SplitRecord | None) -> tuple[set[str], bool]:
    """Return the prefixes of the training images' digests, and whether the set is complete."""
    if split and "witnesses" not in split:  # a published or exported model has no hashes of single images
        return set(), False
    if split and split.get("trained"):
        return set(split["trained"].split()), True
    sample_hashes = split["witnesses"] if split else []
    return {digest[:_HASH_DIGITS] for digest in sample_hashes}, len(sample_hashes) < _SAMPLE_HASH_COUNT


def _find_trained_hashes(data: DataSet, split: SplitRecord) -> set[str]:
    """Return the hashes of a model's training images. If `split` has no full list, derive them from `data`."""
    hashes, is_complete = _get_trained_digests(split)
    if is_complete:
        return hashes
    samples = data.train + data.val
    if compute_fingerprint(data.val) == split["held_out"]:
        own_train = data.train if compute_fingerprint(samples) == split["fingerprint"] else []
        return hashes | set(map(_get_hash, own_train)) | _get_hashes_at(split.get("copy_indices", ()), data.val)
    if compute_fingerprint(samples) != split["fingerprint"]:
        data.notes.append(
            "The initial weights have no full list of their training images, so some may be validated on."
        )
        return hashes
    held_out = _choose_held_out(samples, data.task, split) if split.keys() & {"seed", "held_out_indices"} else []
    is_recovered = "held_out_indices" in split or compute_fingerprint(held_out) == split["held_out"]
    if not is_recovered:
        data.problems.append(
            "the initial weights were trained on a part of these images, and do not record which. Restore the splits "
            "and labels that they had, or pass the run's own model directory as --weights."
        )
    return hashes | (set(map(_get_hash, samples)) - set(map(_get_hash, held_out)) if is_recovered else set())


def _get_hash(sample: Sample) -> str:
    return sample.digest[:_HASH_DIGITS]


def _to_indices(subset: list[Sample], samples: list[Sample]) -> list[int]:
    """Return indices into the sorted hashes of `samples`. A published model keeps these: they identify no image."""
    hashes = set(map(_get_hash, subset))
    return [i for i, value in enumerate(sorted(map(_get_hash, samples))) if value in hashes]


def _get_hashes_at(indices: Iterable[int], samples: list[Sample]) -> set[str]:
    hashes = sorted(map(_get_hash, samples))
    return {hashes[i] for i in indices}


def _choose_held_out(
    samples: list[Sample], task: str, parameters: SplitRecord, excluded: Set[str] = frozenset()
) -> list[Sample]:
    """`excluded` has the hashes of images that must not be chosen."""
    if "held_out_indices" in parameters and parameters["fingerprint"] == compute_fingerprint(samples):
        hashes = _get_hashes_at(parameters["held_out_indices"], samples)
        return [sample for sample in samples if _get_hash(sample) in hashes]
    seed, fraction = parameters["seed"], parameters["fraction"]
    groups = sorted(_group_copies(samples), key=lambda g: hashlib.sha256(f"{seed}{g[0].digest}".encode()).digest())
    chosen = _choose_stratified(groups, fraction, task == "classification", excluded)
    if chosen and parameters.get("version", 1) > 1 and not excluded:  # filling up would use up a new class's images
        chosen = _adjust_total(groups, chosen, fraction)
    held_out = {id(sample) for group in chosen for sample in group}
    return [sample for sample in samples if id(sample) in held_out]


def _group_copies(samples: list[Sample]) -> list[Group]:
    """Group the samples that must stay in one split: identical files, and augmentations of one image."""
    source: dict[str, str] = {}
    ordered = sorted(samples, key=lambda sample: sample.digest)
    return list(
        group_by_key((source.setdefault(sample.digest, get_source_id(sample)), sample) for sample in ordered).values()
    )


def _get_classes(group: Group) -> set[str]:
    return {name for sample in group for name in sample.classes}


def _can_hold_out(group: Group, group_counts: Counter[str]) -> bool:
    """Whether each class of `group` has another group, which stays in training."""
    return all(group_counts[name] > 1 for name in _get_classes(group))


def _choose_stratified(groups: list[Group], fraction: float, strict: bool, excluded: Set[str]) -> list[Group]:
    """Choose `fraction` of each class, and at least one. An image with several classes counts towards its rarest."""
    remaining = Counter(name for group in groups for name in _get_classes(group))
    strata = group_by_key(
        (min(_get_classes(g), key=lambda name: (remaining[name], name), default=""), g) for g in groups
    )

    held_out = []
    for name in sorted(strata):
        quota = max(1, round(fraction * len(strata[name]))) if name else round(fraction * len(strata[name]))
        for group in strata[name]:
            if quota and excluded.isdisjoint(map(_get_hash, group)) and _can_hold_out(group, remaining):
                held_out.append(group)
                remaining.subtract(_get_classes(group))
                quota -= 1
    labeled = [group for group in groups if _get_classes(group)]
    candidates = [group for group in labeled if excluded.isdisjoint(map(_get_hash, group))]
    if not strict and len(labeled) > 1 and candidates and not any(map(_get_classes, held_out)):
        # Every image may be the only one of some class. Hold out the image with the fewest such classes.
        held_out.append(min(candidates, key=lambda group: sum(remaining[name] == 1 for name in _get_classes(group))))
    return held_out


def _adjust_total(groups: list[Group], held_out: list[Group], fraction: float) -> list[Group]:
    """Correct the total, which rounding per class moves far from `fraction` if there are many rare classes."""
    target, tolerance = round(fraction * len(groups)), max(1, 0.05 * len(groups))
    remaining = Counter(name for group in groups for name in _get_classes(group))
    if len(held_out) > max(3, target + tolerance):  # the rarest classes need their images most
        remaining[""] = sum(not _get_classes(group) for group in groups)
        held_out.sort(key=lambda group: -min(remaining[name] for name in _get_classes(group) or {""}))
        retained = held_out[: max(3, target)]
        labeled = [group for group in held_out if _get_classes(group)]
        return retained if any(map(_get_classes, retained)) else retained[:-1] + labeled[:1]
    if len(held_out) < target - tolerance:
        held_out_ids = {id(group) for group in held_out}
        remaining.subtract(name for group in held_out for name in _get_classes(group))
        for group in groups:
            if len(held_out) < target and id(group) not in held_out_ids and _can_hold_out(group, remaining):
                held_out.append(group)
                remaining.subtract(_get_classes(group))
    return held_out
