"""Downloading and uploading a model directory on the Hugging Face Hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, errors, get_token, hf_hub_download

from ..errors import UsageError

PREFIX = "hf-hub:"
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"

_LOGIN_ADVICE = "Run `hf auth login`, or set HF_TOKEN."


def download(reference: str, with_card: bool = False) -> Path:
    """Download `owner/name` or `owner/name@revision`, and return its directory in the cache. No code is fetched."""
    repository, _, revision = reference.partition("@")
    with translate_hub_errors(f"fetch {PREFIX}{reference}"):
        directory = Path(hf_hub_download(repository, CONFIG, revision=revision or None)).parent
        hf_hub_download(repository, WEIGHTS, revision=directory.name)  # that commit, even if the branch has just moved
        if with_card:
            with suppress(errors.RemoteEntryNotFoundError):
                hf_hub_download(repository, CARD, revision=directory.name)
    return directory


def upload(directory: Path, repository: str, public: bool) -> str:
    """Upload a model directory's files in one commit, and return the commit's URL."""
    if repository.count("/") != 1:
        raise UsageError(f"the repository must be named as OWNER/NAME, not {repository}")
    if not get_token():
        raise UsageError(f"publishing needs a Hugging Face token with write access. {_LOGIN_ADVICE}")
    hub = HfApi(token=True)
    with translate_hub_errors(f"publish to {repository}"):
        hub.create_repo(repository, private=not public, exist_ok=True)
        # A repository that was already there has kept its visibility, whatever we asked for.
        private = hub.model_info(repository).private
        if not public and not private:
            raise UsageError(f"{repository} exists and is public, so nothing was uploaded. To go ahead, pass --public.")
        if public and private:
            raise UsageError(
                f"{repository} exists and is private, so nothing was uploaded: making it public would show its earlier "
                "commits too. Change its visibility on the Hub, or leave out --public."
            )
        # As bytes, because the progress bars would show a file's path.
        files = [CommitOperationAdd(name, (directory / name).read_bytes()) for name in (CONFIG, WEIGHTS, CARD)]
        return hub.create_commit(repository, files, commit_message="Publish with coatformer").commit_url


@contextmanager
def translate_hub_errors(action: str) -> Iterator[None]:
    """Convert the client's exceptions to `UsageError`, and remove URL signatures from its warnings."""
    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(_redact_log_record)
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the client passes on those of its HTTP library and of its Xet extension as they are
        raise UsageError(f"could not {action}: {_describe_error(error)}") from error
    finally:
        for handler in handlers:
            handler.removeFilter(_redact_log_record)


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _remove_url_signatures(record.getMessage()), ()
    return True


def _remove_url_signatures(text: str) -> str:
    """A large file's URL is signed, and grants access as a token does."""
    return re.sub(r"(://\S+?)\?\S+", r"\1", text)


def _describe_error(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Ask for access on its page. {_LOGIN_ADVICE}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private and you have no access. {_LOGIN_ADVICE}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the Hub cannot be reached, refuses it, or HF_HUB_OFFLINE is set"
    if isinstance(error, errors.EntryNotFoundError):
        return f"the repository holds no model: that takes {CONFIG} and {WEIGHTS}. Pickled weights are not fetched"
    if isinstance(http_error := error.__cause__ if isinstance(error, RuntimeError) else error, errors.HfHubHTTPError):
        status, reason = (
            http_error.response.status_code,
            _remove_url_signatures(" ".join(str(http_error.server_message or "").split())),
        )
        if status == 401 or (status == 403 and not re.search("quota|storage|limit", reason, re.IGNORECASE)):
            return f"the Hub refused the token ({status}: {reason}). To publish, it must have write access there."
        if status < 500:
            return f"the Hub answered {status} ({reason or http_error.response.reason_phrase})"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, OSError) and error.strerror:  # such as a full disk
        return error.strerror
    if isinstance(error, ValueError):  # a name or a card that is not valid
        return " ".join(str(error).split())
    # Not its text, which may hold a signed address.
    return f"the transfer failed ({type(error.__cause__ or error).__name__}). It is safe to repeat the command."
