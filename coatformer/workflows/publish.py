"""`publish`: any MODEL, as a repository on the Hub."""

import re
import tempfile
from pathlib import Path

from huggingface_hub import ModelCard
from yaml import YAMLError

from ..errors import UsageError
from ..inference.model import load_inference_model
from ..models import VARIANTS
from ..runtime.atomic import write_text
from ..runtime.resources import find_shipped_directory
from ..tasks.whole_network import WholeNetwork
from ..weights import hub
from ..weights.card import MODEL_URI_PLACEHOLDER
from ..weights.store import StoredModel, open_model, save_model_directory

_SHIPPED_CARDS = find_shipped_directory("model_cards")


def publish(model: str | Path, repository: str, public: bool = False) -> str:
    """Upload `model` to `owner/name` in one commit, and return the commit's address.

    The directory is written anew, so only the weights, the known settings and the card are uploaded.
    """
    repository = repository.removeprefix(hub.PREFIX)
    if str(model).startswith(hub.PREFIX):
        model = hub.download(str(model).removeprefix(hub.PREFIX), with_card=True)
    stored = open_model(model)
    _validate_weights(stored)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        save_model_directory(directory, stored.require_spec().without_image_hashes(), stored.state_dict, {})
        if (architecture := stored.name.partition(".")[0]) in VARIANTS:
            card = _format_shipped_card(architecture)
        else:  # its own card has the scores, and whatever its author added
            card = _read_card(stored.card or directory / hub.CARD)
        write_text(directory / hub.CARD, card.replace(MODEL_URI_PLACEHOLDER, hub.PREFIX + repository))
        return hub.upload(directory, repository, public)


def _validate_weights(stored: StoredModel) -> None:
    """Build the model as its downloaders will. Heads that need their config cannot be built here."""
    spec = stored.require_spec()
    if spec.is_timm:
        WholeNetwork(spec.architecture, len(spec.labels.names), **spec.model_args).load_exact_weights(stored)
    elif not spec.needs_config:
        load_inference_model(stored, device="cpu")


def _read_card(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        ModelCard(text)
    except (ValueError, YAMLError) as error:
        raise UsageError(
            f"{path} must be UTF-8 text with a valid YAML header: {' '.join(str(error).split())}"
        ) from error
    return text


def _format_shipped_card(architecture: str) -> str:
    """The card of the packaged weights as a page that stands alone: without relative links, and with the Hub's name."""
    text = _read_card(_SHIPPED_CARDS / f"{architecture}.md")
    if "\n## " not in text:  # a grown size has the sections of T
        text += "".join(_read_card(_SHIPPED_CARDS / "coatformer_t.md").partition("\n## ")[1:])
    text = re.sub(r"\[([^]]*)]\((?!https:|#)[^)]*\)", r"\1", text)
    return text.replace(f'create_model("{architecture}"', f'create_model("{MODEL_URI_PLACEHOLDER}"')
