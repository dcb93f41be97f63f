"""Fetches a model from the Hugging Face hub: only the files asked for, and each only once.

huggingface_hub downloads, caches and retries. This file adds our messages, and what it lacks offline.
"""

import io
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from streamscope.common.saving import full_disk
from streamscope.llama.errors import CheckpointError, DownloadError
from streamscope.llama.loading.files import OPTIONAL_TOKENIZER_FILES, ModelFiles
from streamscope.llama.loading.presets import PRESETS

# Told what is going on, and what fraction of it is done.
Progress = Callable[[str, float | None], None]

_TIMEOUT_S = 30
_CONNECT_TIMEOUT_S = 4
_DELAYS_S = (1, 2, 4, 8)

# With no hub to ask, a file that is not cached may be absent, or just never fetched. Guessing wrong would
# silently drop a chat template. So each of these counts as absent only beside a file that we fetch after it.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_ABSENT_IF_CACHED = {
    "generation_config.json": _WEIGHTS,
    "quantize_config.json": _WEIGHTS,
    "model.safetensors": _WEIGHTS,
    "tokenizer.json": ("tokenizer.model",),
    **dict.fromkeys(OPTIONAL_TOKENIZER_FILES, ("tokenizer_config.json",)),
}


class HubRepo(ModelFiles):
    """Without `progress`, a download shows the hub's own bar on the terminal."""

    is_remote = True

    def __init__(self, repo_id: str, progress: Progress | None = None, revision: str | None = None) -> None:
        if revision is not None and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise CheckpointError(f"{revision!r} is no revision: name a branch, a tag or a commit")
        self._repo_id, self._asked_revision = repo_id, revision
        self.name = f"{repo_id} at {revision}" if revision else repo_id
        self._progress = progress
        if progress:  # the caller shows what is going on, and a failed download gets one message: ours
            logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self._snapshot: Path | None = None
        self._has_answered = self._is_unreachable = False
        try:  # all the other files come from the commit that the config came from
            self._snapshot = self.require(self.config_name).parent
        except errors.HFValidationError:
            raise CheckpointError(f"{repo_id!r} is neither a folder nor a hub id like owner/name") from None

    @property
    def _revision(self) -> str | None:
        return self._snapshot.name if self._snapshot else self._asked_revision

    def find(self, filename: str) -> Path | None:
        cached = hub.try_to_load_from_cache(self._repo_id, filename, revision=self._revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None  # else it is known not to exist
        may_be_absent = any(map(self._is_cached, _ABSENT_IF_CACHED.get(filename, ())))
        if self._is_unreachable and may_be_absent:
            return None
        with suppress(OSError, ValueError):  # the cache may be read-only
            if self._snapshot and self._absence_note(filename).exists():
                return None
        try:
            return self._download(filename, retries=not may_be_absent)
        except (DownloadError, CheckpointError):
            self._is_unreachable = True
            if may_be_absent:
                return None
            raise

    def listing(self) -> list[str]:
        with suppress(Exception):  # a mirror may have no such service, and the refusal does not need it
            info = hub.HfApi().model_info(self._repo_id, revision=self._revision, timeout=_TIMEOUT_S)
            return sorted(file.rfilename for file in info.siblings or [])
        return []

    def _is_cached(self, filename: str) -> bool:
        return isinstance(hub.try_to_load_from_cache(self._repo_id, filename, revision=self._revision), str)

    def _absence_note(self, filename: str) -> Path:
        """The hub's cache remembers a missing file only if the server sends an error code, and a mirror sends
        none. So we keep notes, in the folder that huggingface_hub sets aside for other libraries."""
        config = self.require(self.config_name)
        download = f"{self._revision}-{config.lstat().st_mtime_ns}"  # a model fetched again has no notes
        return hub.cached_assets_path("streamscope", self._repo_id, download) / f"{filename}.absent"

    def _download(self, filename: str, *, retries: bool) -> Path | None:
        bar = _reporting_bar(f"Downloading {filename}", self._progress) if self._progress else None
        try:
            # Offline, a run must start or fail at once. So only a hub that has answered is tried again.
            if not retries:
                self._ask_once(filename)
            elif not self._has_answered:
                with suppress(errors.HfHubHTTPError):  # even a refusal is an answer
                    self._ask_once(filename)
            self._has_answered = True
            return self._fetch(filename, bar)
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self._repo_id} is gated: accept its terms on huggingface.co, then run: hf auth login"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self._repo_id} has no revision {self._revision!r}: name a branch, tag or commit of it"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                f"{self._repo_id} is neither a folder nor a model on huggingface.co. Check the spelling; "
                "for a private model, run: hf auth login"
            ) from error
        except Exception as error:  # the HTTP client's errors have no base class that the hub promises
            reason = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(reason, errors.HfHubHTTPError) and reason.response.status_code == 404:
                if self._snapshot:
                    with suppress(OSError, ValueError):
                        self._absence_note(filename).touch()
                return None
            raise DownloadError(
                f"cannot fetch {filename} of {self.name} from the Hugging Face hub: "
                f"{self._explain(reason or error)}"
            ) from error

    def _ask_once(self, filename: str) -> None:
        """With no network, `hf_hub_download` would try again and again before it failed."""
        url = hub.hf_hub_url(self._repo_id, filename, revision=self._revision)
        timeouts: Any = (_CONNECT_TIMEOUT_S, hub.constants.HF_HUB_ETAG_TIMEOUT)  # to connect, and to answer
        hub.get_hf_file_metadata(url, timeout=timeouts)

    def _fetch(self, filename: str, bar: Any) -> Path:
        """huggingface_hub retries all but a server's error in answer to the request for the content."""
        fetch = partial(hub.hf_hub_download, self._repo_id, filename, revision=self._revision, tqdm_class=bar)
        for delay_s in _DELAYS_S:
            try:
                return Path(fetch())
            except errors.HfHubHTTPError as error:
                if error.response.status_code < 500:
                    raise
            time.sleep(delay_s)
        return Path(fetch())

    def _explain(self, error: BaseException) -> str:
        """The cause, and on a second line the remedies."""
        cause, remedy = str(error).strip().partition("\n")[0] or type(error).__name__, "Check the network"
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            cause = " ".join(f"{status} {error.response.reason_phrase}. {error.server_message or ''}".split())
            is_busy = status in (408, 429) or status >= 500
            remedy = "Try again later" if is_busy else "Check that you may read it (hf auth whoami)"
        elif no_room := full_disk(error):
            cause, remedy = no_room, f"Make room in {hub.constants.HF_HUB_CACHE}, or set HF_HOME"
        elif isinstance(error, errors.OfflineModeIsEnabled):
            cause, remedy = "it is not in the cache, and HF_HUB_OFFLINE is set", "Unset that"
        elif isinstance(error, PermissionError):
            remedy = "Set HF_HOME to a folder that you can write to"
        # Random weights need the model's shape: its config, or one that is built in.
        if self._snapshot or (self._repo_id in PRESETS and self._asked_revision is None):
            return f"{cause}\n{remedy}, give --model a local folder, or use --random-weights to go without."
        return f"{cause}\n{remedy}, or give --model a local folder."


def _reporting_bar(text: str, progress: Progress) -> "type[tqdm[Any]]":
    """Under Xet one file has two bars, for the bytes received and written. The further one is shown."""
    furthest = 0.0

    class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
        def __init__(self, **options: Any) -> None:
            nowhere = io.StringIO()
            super().__init__(total=options.get("total"), initial=options.get("initial", 0), file=nowhere)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            nonlocal furthest
            furthest = max(furthest, min(1.0, self.n / self.total) if self.total else 0)
            progress(text, furthest if self.total or furthest else None)

    return Bar
