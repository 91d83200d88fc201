"""Finding the published DSpark drafter that --draft names, in a folder or on the hub."""

from dataclasses import dataclass, replace
from pathlib import Path

from mobilize.base.files import sha256_file
from mobilize.base.units import format_bytes
from mobilize.base.validation import suggestion
from mobilize.bundle.locate import HUB_PREFIX
from mobilize.bundle.manifest import Drafter
from mobilize.errors import BadInputError
from mobilize.export.architecture.shape import Shape
from mobilize.export.checkpoint.repository import HUB_ID, Repository, open_configs, open_repository
from mobilize.export.checkpoint.tensors import Tensors, weight_files
from mobilize.export.drafters.dspark_config import DSparkConfig, read_dspark_config
from mobilize.export.drafters.dspark_pairing import require_paired
from mobilize.export.drafters.dspark_weights import choose_formats, read_weights
from mobilize.export.model.design import Design
from mobilize.export.model.guessing.ahead import AheadGuesser
from mobilize.export.model.guessing.dspark import DSpark
from mobilize.export.settings import DRAFTS, Target
from mobilize.export.weights.recipe import Recipe
from mobilize.export.weights.stream import Weights
from mobilize.progress import Progress


@dataclass(frozen=True)
class PublishedDrafter:
    repository: Repository
    config: DSparkConfig

    def load(self, design: Design, tensors: Tensors, recipe: Recipe, progress: Progress) -> tuple[Design, Weights]:
        """Fetch and check the weights. `tensors` are the model's.

        The design grows if they hold an embedding or a head that isn't the model's, which no config shows.
        """
        folder = self.repository.folder
        self.repository.fetch(weight_files(folder), progress)
        source, weights = read_weights(folder, self.config, design.shape, tensors, recipe)
        assert isinstance(design.guesser, AheadGuesser)
        guesser = replace(design.guesser, sources=(*design.guesser.sources[:-1], source))
        if added := guesser.weight_bytes - design.guesser.weight_bytes:
            progress.note(
                f"The embedding or the head of {self.repository.name} differs from the model's, so the bundle holds "
                f"both, and is {format_bytes(added)} larger than `mobilize plan` says."
            )
        return replace(design, guesser=guesser), weights

    def for_manifest(self) -> Drafter:
        folder = self.repository.folder
        files = {name: sha256_file(folder / name) for name in ("config.json", *weight_files(folder))}
        return Drafter(model=self.repository.name, revision=self.repository.revision, files=files)


def open_drafter(target: Target, model: Repository, shape: Shape, progress: Progress) -> PublishedDrafter | None:
    """Fetch all but the drafter's weights, and refuse it unless it suits the model. None if --draft names none."""
    if not target.draft or target.draft in DRAFTS:
        return None
    repository = open_repository(*_place(target.draft), progress)
    repository.require_whole_model()
    config = read_dspark_config(repository.config(), repository.name)
    config.drafter_shape(shape)
    require_paired(repository, config.target_name, model, target.base, progress)
    return PublishedDrafter(repository, config)


def planned_dspark(draft: str | Path, model: Shape, recipe: Recipe) -> DSpark:
    """The drafter as its config alone describes it. Once that file is cached, the hub isn't asked again."""
    repository = open_configs(*_place(draft))
    repository.require_config()
    shape = read_dspark_config(repository.config(), repository.name).drafter_shape(model)
    return DSpark(shape, choose_formats(shape, recipe))


def _place(draft: str | Path) -> tuple[str | Path, str | None]:
    """A folder, or a hub id and the revision that follows its @."""
    if Path(draft).expanduser().exists():
        return draft, None
    name, _, revision = str(draft).partition("@")
    if isinstance(draft, str) and "/" in (hub_id := name.removeprefix(HUB_PREFIX)) and HUB_ID.fullmatch(hub_id):
        return name, revision or None
    raise BadInputError(
        f"--draft is {str(draft)!r}, and there is no such folder.{suggestion(str(draft), DRAFTS)} Choose from "
        f"{', '.join(DRAFTS)}, or give a DSpark drafter's folder or its hub id, such as openbmb/MiniCPM5-2B-DSpark."
    )
