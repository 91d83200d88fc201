"""Files from the Hugging Face hub, through its cache."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import httpx
import huggingface_hub as hub
import yaml
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from tqdm import tqdm

from mobilize.base.files import require_space
from mobilize.base.validation import suggestion
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import SILENT, Advance, Progress

LISTED_FILES = 20  # in an error
EMBEDDING_MODULES = "modules.json"  # where sentence-transformers lists the pooling that follows a model

_CONFIGS = frozenset({"config.json", "adapter_config.json", EMBEDDING_MODULES})
_FAILURES = (httpx.HTTPError, hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError)


@dataclass(frozen=True)
class Snapshot:
    """A repository at one commit."""

    name: str
    commit: str
    files: frozenset[str]  # fetched or not

    def fetch(self, names: Sequence[str], progress: Progress) -> Path:
        """Downloads files, and returns the folder that holds them."""
        with _errors(self.name, self.commit):
            self.download(names, progress)
            return Path(hub.hf_hub_download(self.name, names[0], revision=self.commit)).parents[names[0].count("/")]

    def download(self, names: Sequence[str], progress: Progress) -> None:
        """Downloads those of `names` that aren't cached yet."""
        if not (missing := [name for name in names if not _cached(self.name, name, self.commit)]):
            return
        urls = (hub.hf_hub_url(self.name, name, revision=self.commit) for name in missing)
        total = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
        cache = Path(hub.constants.HF_HUB_CACHE)
        require_space(cache, total, f"downloading {self.name}", "or set HF_HOME to a folder on another disk")
        with progress.task("download", total, "bytes") as advance:
            for name in missing:
                hub.hf_hub_download(self.name, name, revision=self.commit, tqdm_class=_file_bar(advance))


def _file_bar(advance: Advance) -> type:
    """A class for huggingface_hub's bar of one file, which passes each byte to `advance` once.

    Xet counts the bytes that it has received and those that it has written, in two bars unless the class has
    `update_transfer`. Either count can lag far behind the other, so the larger one is shown.
    """

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, total: int | None = None, initial: int = 0, **__: Any) -> None:
            super().__init__(file=io.StringIO(), total=total)
            self.written = self.received = initial
            self.shown = 0
            self._show()

        def update(self, n: int = 1) -> None:
            self.written += n
            self._show()

        def update_transfer(self, n: int = 1) -> None:
            self.received += n
            self._show()

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

        def _show(self) -> None:
            done = max(self.written, min(self.received, self.total or 0))
            advance(done - self.shown)
            self.shown = done

    return Bar


def open_snapshot(name: str, revision: str | None, main_files: Sequence[str], progress: Progress) -> Snapshot:
    """Lists a repository's files. If the hub is out of reach, uses a cached snapshot that has one of `main_files`."""
    with _errors(name, revision), disable_progress_bars():
        try:
            snapshot = _list(name, revision)
        except _FAILURES as error:
            if cached := next(filter(None, (_cached(name, file, revision) for file in main_files)), None):
                _note_old_copy(name, revision, cached.parent.name, error, progress)
                return Snapshot(name, cached.parent.name, frozenset(path.name for path in cached.parent.iterdir()))
            raise
        for file in sorted(snapshot.files & _CONFIGS):  # downloading by a branch's name records it for use offline
            hub.hf_hub_download(name, file, revision=revision)
        return snapshot


def _list(name: str, revision: str | None) -> Snapshot:
    info = hub.model_info(name, revision=revision, timeout=30)
    return Snapshot(name, str(info.sha), frozenset(file.rfilename for file in info.siblings or ()))


def _note_old_copy(name: str, revision: str | None, commit: str, error: Exception, progress: Progress) -> None:
    if revision != commit and not hub.constants.HF_HUB_OFFLINE:
        refused = isinstance(error, hub_errors.HfHubHTTPError)
        progress.note(
            f"The hub {f'refused {name}' if refused else 'is out of reach'}, so this uses the copy of "
            f"{name} that was downloaded earlier (commit {commit[:7]}). It may be out of date."
        )


def fetch_model(
    name: str, revision: str | None, file: str | None, endings: Sequence[str], progress: Progress
) -> tuple[str, Path]:
    """Downloads a model's file and any .sha256 file beside it. Returns the file's name and its path.

    Without `file`, it takes the repository's only file of the first kind in `endings` that is there. When the hub is
    out of reach, the cached copy is used.
    """
    with _errors(name, revision, "file", "give the path of a file that exists"), disable_progress_bars():
        try:
            snapshot = _list(name, revision)
        except _FAILURES as error:
            folder, held = _cached_files(name, revision)
            if not any(each == file if file else each.endswith(tuple(endings)) for each in held):
                raise
            _note_old_copy(name, revision, commit := folder.name, error, progress)
            path = folder / (file := _choose(name, revision, file, held, endings))
        else:
            commit = snapshot.commit
            file = _choose(name, revision, file, snapshot.files, endings)
            snapshot.download([each for each in (file, f"{file}.sha256") if each in snapshot.files], progress)
            path = Path(hub.hf_hub_download(name, file, revision=commit))
            if _cached(name, file, revision) != path:  # a download by a branch's name records it, for use offline
                hub.hf_hub_download(name, file, revision=revision)
    progress.announce(f"Using {name}/{file} from the hub, at commit {commit[:7]}.")
    return file, path


def _cached_files(name: str, revision: str | None) -> tuple[Path, list[str]]:
    """Finds the folder of a repository's snapshot in the hub's cache, and its files. With no snapshot, lists none."""
    try:
        folder = Path(str(hub.snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])))
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HFValidationError):
        return Path(), []
    return folder, [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _choose(name: str, revision: str | None, file: str | None, files: Collection[str], endings: Sequence[str]) -> str:
    kinds = [sorted(each for each in files if each.endswith(ending)) for ending in endings]
    models = [each for kind in kinds for each in kind] if file else next(filter(None, kinds), [])
    if file in models or (not file and len(models) == 1):
        return file or models[0]
    place = f"{name}@{revision}" if revision else name
    listed = "".join(f"\n  hf://{place}/{each}" for each in models[:LISTED_FILES])
    listed += f"\n  and {len(models) - LISTED_FILES} more" * (len(models) > LISTED_FILES)
    if not models:
        checkpoint = f" It is a checkpoint, and `mobilize export {name}` makes one." * (not _CONFIGS.isdisjoint(files))
        raise BadInputError(f"{place} on the hub has no {endings[0]} file.{checkpoint or ' Check its name.'}")
    problem = f"has no bundle {file}.{suggestion(file, models)}" if file else f"has {len(models)} models."
    raise BadInputError(f"{place} on the hub {problem} Give one of these:{listed}")


def licence(name: str, commit: str) -> dict[str, Any]:
    """The keys of a model's card that state its licence, with `license` as a list. Empty if it states none."""
    with _errors(name, commit, instead="look at its files"), disable_progress_bars():
        card = _cached(name, "README.md", commit)
        # A download would try for half a minute to reach a hub that is away.
        if not card and "README.md" in _list(name, commit).files:
            card = Path(hub.hf_hub_download(name, "README.md", revision=commit))
    try:
        header = (card and hub.metadata_load(card)) or {}
    except (yaml.YAMLError, ValueError):
        return {}
    if not (stated := header.get("license")):
        return {}
    found: dict[str, Any] = {key: str(header[key]) for key in ("license_name", "license_link") if header.get(key)}
    if "license_link" in found:  # it may be a file of that repository
        found["license_link"] = urljoin(f"https://huggingface.co/{name}/blob/{commit}/", found["license_link"])
    return {"license": list(map(str, stated if isinstance(stated, list) else [stated]))} | found


def has_file(name: str, config: str, revision: str | None) -> bool:
    """Whether a repository has one of the config files. They are cached together, so the hub is asked only once."""
    if any(_cached(name, file, revision) for file in _CONFIGS):
        return _cached(name, config, revision) is not None
    return config in open_snapshot(name, revision, (), SILENT).files


def small_file(name: str, file: str, revision: str | None) -> Path:
    """Returns the path of one file of a repository. Once the file is cached, the hub isn't asked again."""
    with _errors(name, revision), disable_progress_bars():
        return _cached(name, file, revision) or Path(hub.hf_hub_download(name, file, revision=revision))


def was_downloaded(name: str, endings: tuple[str, ...]) -> bool:
    """Whether the hub's cache holds a model of this repository, which the user has therefore chosen before."""
    try:
        cached = hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos
    except hub_errors.CacheNotFound:
        return False
    revisions = [revision for each in cached if each.repo_id == name for revision in each.revisions]
    return any(file.file_name.endswith(endings) for revision in revisions for file in revision.files)


def own_accounts() -> set[str]:
    """The user who is logged in to the hub, and their organizations. Empty with no token, or no answer from the hub."""
    if not (token := hub.get_token()):
        return set()
    try:  # the library's own `whoami` would wait without end for a hub that is silent
        url, headers = f"{hub.constants.ENDPOINT}/api/whoami-v2", {"Authorization": f"Bearer {token}"}
        answer = hub.get_session().get(url, headers=headers, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        user = answer.raise_for_status().json()
        return {account["name"].lower() for account in (user, *user.get("orgs", ()))}
    except (*_FAILURES, ValueError, KeyError):
        return set()


def _cached(name: str, file: str, revision: str | None) -> Path | None:
    found = hub.try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


@contextmanager
def _errors(
    name: str,
    revision: str | None,
    local: str = "folder",
    instead: str = "export from a folder that holds the checkpoint",
) -> Iterator[None]:
    """Rewords the hub's errors. `local` is what else the name could mean, and `instead` is a way without the hub."""
    token = "set HF_TOKEN to a token that may read it"
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise BadInputError(f"{name} is gated. Accept its terms at huggingface.co/{name}, then {token}.") from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise BadInputError(
            f"There is no model {name} on the hub, and no such {local}. Check the spelling; if it is private, {token}."
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise BadInputError(f"{name} has no revision {revision}. Give one of its branches, tags or commits.") from error
    except _FAILURES as error:
        answer = error.__cause__ if isinstance(error, hub_errors.LocalEntryNotFoundError) else error
        if isinstance(answer, hub_errors.HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
            raise BadInputError(
                f"The hub refused {name} (HTTP {answer.response.status_code}). Check the spelling, {token}, or "
                f"{instead}."
            ) from error
        raise PlatformError(
            f"Can't fetch {name} from the hub: {str(error).strip().splitlines()[0]} Check the connection and run "
            f"the command again, or {instead}."
        ) from error
