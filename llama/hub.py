"""Fetches a model from the Hugging Face hub: only the files asked for, and each only once."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils._validators import validate_repo_id
from tqdm import tqdm

from streamscope.llama.errors import CheckpointError, DownloadError
from streamscope.llama.files import ModelFiles

# Told what is going on, and what fraction of it is done.
Progress = Callable[[str, float | None], None]

_PROBE_TIMEOUT_S = 30


class HubRepo(ModelFiles):
    """Without `progress`, a download shows the hub's own bar on the terminal."""

    def __init__(self, repo_id: str, progress: Progress | None = None) -> None:
        try:
            validate_repo_id(repo_id)
        except errors.HFValidationError:
            raise CheckpointError(f"{repo_id!r} is neither a folder nor a hub id like owner/name") from None
        self.name = repo_id
        self._progress = progress
        self._revision: str | None = None
        self._outage: DownloadError | None = None
        # All the other files come from the commit that the config came from.
        self._revision = self.require(self.config_name).parent.name

    def find(self, filename: str) -> Path | None:
        cached = try_to_load_from_cache(self.name, filename, revision=self._revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None  # else it is known not to exist
        if self._outage is None:
            try:
                return self._download(filename)
            except DownloadError as error:
                self._outage = error
        # A model whose weights are cached works offline: what is not beside them is taken to be absent.
        if self._revision and any(self._is_cached(f"model.safetensors{end}") for end in ("", ".index.json")):
            return None
        raise self._outage

    def require(self, filename: str) -> Path:
        if self.find(filename) is None and self._outage:
            raise self._outage
        return super().require(filename)

    def _is_cached(self, filename: str) -> bool:
        return isinstance(try_to_load_from_cache(self.name, filename, revision=self._revision), str)

    def _download(self, filename: str) -> Path | None:
        bar = _reporting_bar(f"Downloading {filename}", self._progress) if self._progress else None
        try:
            # A download retries for half a minute before it admits that there is no network. This does not.
            get_hf_file_metadata(
                hf_hub_url(self.name, filename, revision=self._revision), timeout=_PROBE_TIMEOUT_S
            )
            return Path(hf_hub_download(self.name, filename, revision=self._revision, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated: accept its terms on huggingface.co, then run: hf auth login"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on huggingface.co. Check the spelling; "
                "for a private model, run: hf auth login"
            ) from error
        except Exception as error:  # the HTTP client's errors have no base class that the hub promises
            cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
            raise DownloadError(
                f"cannot fetch {filename} of {self.name} from the Hugging Face hub: {cause}\n"
                "Check the network, give --model a local folder, or use --random-weights to go without."
            ) from error


def _reporting_bar(text: str, progress: Progress) -> "type[tqdm[Any]]":
    class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
        def __init__(self, **options: Any) -> None:
            super().__init__(
                total=options.get("total"), initial=options.get("initial", 0), file=io.StringIO()
            )

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            progress(text, min(1.0, self.n / self.total) if self.total else None)

    return Bar
