"""Finding a bundle that a user names: a file, or [hf://]ORG/REPO[@REVISION][/FILE] on the Hugging Face hub.

`build/out/model.litertlm` reads as a path and as a name on the hub, where anyone may own `build/out`. So a name
without `hf://` goes to the hub only where it can't be a mistyped path that leads to a stranger's model.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from mobilize.errors import BadInputError
from mobilize.progress import Progress

SUFFIX = ".litertlm"
HUB_PREFIX = "hf://"
RUNTIME_PUBLISHER = "litert-community"  # Google's organization for LiteRT's models
_ON_HUB = re.compile(r"(?P<org>\w[\w.-]*)/(?P<repo>\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<file>.+)?)?", re.ASCII)
_ENDINGS = (SUFFIX, ".gguf")


class Located(NamedTuple):
    path: Path
    name: Path  # a local file's path, or ORG/REPO/FILE on the hub, which unlike `path` is the same for every commit


def locate(model: str | os.PathLike[str], progress: Progress, home: Path = Path(), or_gguf: bool = False) -> Located:
    """Find a model's file, and download it if it is on the hub.

    A relative path starts at `home`. Only a `str` can name a model on the hub, and a `Path` never does.
    """
    path = home / os.path.expanduser(model)  # noqa: PTH111  pathlib's fails on a name such as ~draft.litertlm
    if not isinstance(model, str) or not (named := _name_on_hub(model, home)):
        return Located(path, path)
    from mobilize.base import hub  # takes a moment to import

    repo = f"{named['org']}/{named['repo']}"
    endings = _ENDINGS if or_gguf else (SUFFIX,)
    file, fetched = hub.fetch_model(repo, named["revision"], named["file"], endings, progress)
    return Located(fetched, Path(repo + f"@{named['revision']}" * bool(named["revision"]), file))


def _name_on_hub(text: str, home: Path) -> re.Match[str] | None:
    """The parts of a name on the hub, or None for a path. Text that could be either, and is no file, is refused."""
    named = _ON_HUB.fullmatch(text.removeprefix(HUB_PREFIX))
    if text.startswith(HUB_PREFIX):
        if not named:
            raise BadInputError(f"{text} names nothing on the hub. Write {HUB_PREFIX}ORG/REPO[@REVISION][/FILE].")
        return named
    if not named or os.path.lexists(home / named["org"]):
        return None
    if not named["file"] and named["repo"].lower().endswith(_ENDINGS):
        return None
    from mobilize.base.hub import own_accounts, was_downloaded

    org, repo = named["org"], f"{named['org']}/{named['repo']}"
    if named["revision"] or org == RUNTIME_PUBLISHER or was_downloaded(repo, _ENDINGS) or org.lower() in own_accounts():
        return named
    raise BadInputError(
        f"Can't read {home / text}: No such file or directory. Check the path. "
        f"For a model on the hub, write {HUB_PREFIX}{text}."
    )
