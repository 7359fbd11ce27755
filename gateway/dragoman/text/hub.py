"""Resolves a model name to a local directory, downloading from the Hugging Face Hub if needed."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from dragoman.contract.errors import UnknownModel


def resolve_model_directory(model: str, *, include_weights: bool = False) -> Path:
    """Return `model` if it is a directory, or else the snapshot of the Hub repository `model`."""
    if (directory := Path(model).expanduser()).is_dir():
        return directory
    patterns = ["*.json", "*.jinja", *(["model*.safetensors"] if include_weights else [])]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns="*/*"))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UnknownModel(
            f"{model!r} is not a directory, and could not be fetched from the hub: {cause}"
        ) from error
