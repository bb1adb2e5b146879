"""A model repository on the hub, whose files are downloaded one at a time, all from one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants
lazy from huggingface_hub import errors

from zoo.checkpoint.repository import Files
from zoo.errors import ZooError
from zoo.filesystem import read_json, write_atomically, write_json

COMMIT_HASH = re.compile("[0-9a-f]{40}")
CONVERSION_BOT = "SFconvertbot"  # The hub's account that offers safetensors conversions as pull requests.
REQUEST_TIMEOUT_SECONDS = 10
MAX_POLL_TIMEOUT_SECONDS = (2**31 - 1) // 1000

# The client passes this environment variable to poll(), which raises OverflowError above 2**31 - 1 milliseconds.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_POLL_TIMEOUT_SECONDS)


class HubUnreachableError(ZooError):
    """The hub did not answer, or answered with a temporary error."""


class HubFiles(Files):
    """A commit hash is read from the cache with no request. A branch or tag is resolved online if possible."""

    is_immutable = True  # The cache names each file by the hash of its content.

    def __init__(self, location: str) -> None:
        path, _, revision = location.partition("@")
        components = path.split("/")
        self.repo_id = "/".join(components[:2])
        self.file_name = "/".join(components[2:]) or None
        self.commit = revision if COMMIT_HASH.fullmatch(revision) else self._resolve_revision(revision or "main")
        self.location = f"{path}@{self.commit}"

    def __str__(self) -> str:
        return self.location.partition("@")[0]

    def find_file(self, *names: str) -> str | None:
        if cached_name := next((name for name in names if self._find_cached_file(name)), None):
            return cached_name
        return next((name for name in names if name in (self._file_listing or ())), None)

    def fetch_file(self, name: str) -> Path:
        if cached_path := self._find_cached_file(name):
            return cached_path
        if self._file_listing is not None and name not in self._file_listing:
            raise ZooError(f"{self.repo_id} has no {name}.")
        with translate_hub_errors(self.repo_id):
            # With no network, the download retries for half a minute, whereas this request fails immediately.
            url = hub.hf_hub_url(self.repo_id, name, revision=self.commit)
            hub.get_hf_file_metadata(url, timeout=REQUEST_TIMEOUT_SECONDS)
            return Path(hub.hf_hub_download(self.repo_id, name, revision=self.commit))

    def list_names(self) -> list[str]:
        return sorted(name for name in self._file_listing or () if "/" not in name)

    def select_file(self, name: str) -> Files:
        return HubFiles(f"{self.repo_id}/{name}@{self.commit}")

    def find_safetensors_conversion(self) -> Files | None:
        record_key = f"{self.commit}-converted"
        if record := self._read_record(record_key):
            return HubFiles(f"{self.repo_id}@{record['commit']}")
        with suppress(ZooError), translate_hub_errors(self.repo_id):
            for request in hub.get_repo_discussions(
                self.repo_id, author=CONVERSION_BOT, discussion_type="pull_request"
            ):
                history = hub.list_repo_commits(self.repo_id, revision=request.git_reference)
                is_child_of_commit = len(history) > 1 and history[1].commit_id == self.commit
                if request.author == CONVERSION_BOT and is_child_of_commit:
                    self._write_record(record_key, {"commit": history[0].commit_id})
                    return HubFiles(f"{self.repo_id}@{history[0].commit_id}")
        return None

    def _resolve_revision(self, revision: str) -> str:
        """Return the newest commit of `revision`, or the cached one if the hub is unreachable."""
        try:
            self._fetch_listing(revision)  # Unlike `resolve_revision`, this request has a timeout.
            with translate_hub_errors(self.repo_id):
                return hub.resolve_revision(self.repo_id, revision=revision).resolved  # Writes refs/<revision>.
        except HubUnreachableError:
            with suppress(errors.RevisionResolutionError):
                return hub.resolve_revision(self.repo_id, revision=revision, local_files_only=True).resolved
            if record := self._read_record(revision):
                return record["commit"]
            raise

    @cached_property
    def _file_listing(self) -> list[str] | None:
        """The commit's file names, or None if the hub is unreachable and another program filled the cache."""
        try:
            return (self._read_record(self.commit) or self._fetch_listing(self.commit))["files"]
        except HubUnreachableError:
            if any(self._find_cached_file(name) for name in ("config.json", "zoo.toml", self.file_name) if name):
                return None
            raise

    def _find_cached_file(self, name: str) -> Path | None:
        """Use the documented cache layout, since `try_to_load_from_cache` would import the whole HTTP client."""
        repository_directory = Path(constants.HF_HUB_CACHE, f"models--{self.repo_id.replace('/', '--')}")
        path = repository_directory / "snapshots" / self.commit / name
        return path if ".." not in Path(name).parts and not Path(name).is_absolute() and path.is_file() else None

    def _fetch_listing(self, revision: str) -> dict[str, Any]:
        with translate_hub_errors(self.repo_id):
            info = hub.model_info(self.repo_id, revision=revision, timeout=REQUEST_TIMEOUT_SECONDS)
        record = {"commit": info.sha, "files": [file.rfilename for file in info.siblings or ()]}
        for key in {revision, str(info.sha)}:
            self._write_record(key, record)
        return record

    # The hub's cache does not list the files that a commit lacks, so listings are kept in its assets cache.

    def _get_record_path(self, key: str) -> Path:
        return Path(constants.HF_ASSETS_CACHE, "gpt-zoo", self.repo_id.replace("/", "--"), f"{quote(key, '')}.json")

    def _read_record(self, key: str) -> dict[str, Any]:
        path = self._get_record_path(key)
        return read_json(path) if path.is_file() else {}

    def _write_record(self, key: str, record: dict[str, Any]) -> None:
        path = self._get_record_path(key)
        with suppress(ZooError), write_atomically(path, overwrite=True) as temporary_path:  # It may be read-only.
            write_json(temporary_path, record)


@contextmanager
def translate_hub_errors(repo_id: str, *, is_upload: bool = False) -> Iterator[None]:
    """Convert the errors of the hub's client to a `ZooError` that names the cause and the remedy."""
    try:
        yield
    except errors.HFValidationError:
        raise ZooError(f'"{repo_id}" is not a valid hub id.') from None
    except errors.GatedRepoError:
        url = f"{constants.ENDPOINT}/{repo_id}"
        raise ZooError(f"{repo_id} is gated. Accept its terms at {url}, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise ZooError(f"{repo_id} has no such revision.") from None
    except errors.HfHubHTTPError as error:
        raise _convert_http_error(error, repo_id, is_upload) from None
    except (errors.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        if is_upload:
            raise HubUnreachableError(f"cannot reach the hub to push {repo_id}: {error}") from None
        raise HubUnreachableError(f"cannot reach the hub for {repo_id}, which is not fully cached: {error}") from None
    except OSError as error:
        action = f"push {repo_id}" if is_upload else f"store {repo_id} in {constants.HF_HUB_CACHE}"
        raise ZooError(f"cannot {action}: {error.strerror or error}.") from None


def _convert_http_error(error: errors.HfHubHTTPError, repo_id: str, is_upload: bool) -> ZooError:
    status = error.response.status_code
    reason = f"HTTP {status}: {error.server_message}" if error.server_message else f"HTTP {status}"
    if status in (408, 429) or status >= 500:
        return HubUnreachableError(f"the hub is unavailable for {repo_id} ({reason}). Try again later.")
    if is_upload and status == 401:
        return ZooError(f"pushing to {repo_id} requires a valid token ({reason}). Run `hf auth login`.")
    if is_upload and status == 403:
        return ZooError(f"your token has no write permission for {repo_id} ({reason}). Check the owner and the token.")
    if is_upload or status not in (401, 403, 404):
        return ZooError(f"the hub rejected the request for {repo_id} ({reason}).")
    if "/" in repo_id and Path(repo_id).parent.is_dir():
        return ZooError(f"there is no directory or file {repo_id}, and the hub has no model with that id ({reason}).")
    return ZooError(
        f'there is no directory {repo_id}, and the hub has no model "{repo_id}" that you can access ({reason}). '
        "Check the spelling. For a private model, run `hf auth login`."
    )
