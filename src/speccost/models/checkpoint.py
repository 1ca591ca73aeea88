"""Finds a model (a folder, a shipped shape or a hub name) and reads its files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from speccost.core.errors import Refusal, naming
from speccost.core.files import read_json, write_text
from speccost.models.description import Description
from speccost.models.reading import describe
from speccost.models.shape import Shape

SHAPES = Path(__file__).with_name("shapes")
INDEX = "model.safetensors.index.json"
GENERATION_FILE = "generation_config.json"
TEXT_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", GENERATION_FILE]
QUANT_FILE = "hf_quant_config.json"
FILES = [*TEXT_FILES, QUANT_FILE, "additional_chat_templates/tool_use.jinja", INDEX, "model*.safetensors"]
PICKLE = "pytorch_model.bin"  # read only for a head
FLOATS = ("BF16", "F16", "F32")
OTHER_KINDS = "Use `kind: server` to measure it on a server, or `kind: prediction` to estimate its cost"


class StoredTensor(NamedTuple):
    """A tensor in a checkpoint's file, whose values are loaded only when `read` is called."""

    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config_file: Path
    revision: str | None = None  # the hub's commit

    @property
    def folder(self) -> Path:
        return self.config_file.parent

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.config_file)

    @cached_property
    def quant_file(self) -> dict[str, Any]:
        return self.optional_json(QUANT_FILE)

    @cached_property
    def description(self) -> Description:
        config, quant_file = self.config, self.quant_file
        with naming(self.name):
            return describe(config, quant_file, self.name)

    @cached_property
    def shape(self) -> Shape:
        config, quant_file = self.config, self.quant_file
        try:
            return Shape.from_config(config, quant_file, self.name)
        except Refusal as error:
            raise Refusal(f"{self.name}: {error}. {OTHER_KINDS}") from None

    def files(self) -> list[Path]:
        """Return the model's files that the engine may read."""
        names = FILES if self.has_safetensors else [*FILES, PICKLE]
        return sorted({self.config_file, *(file for name in names for file in self.folder.glob(name))})

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    @property
    def downloads(self) -> list[list[str]]:
        """Lists of file patterns, which are downloaded in order until one has brought safetensors."""
        return [FILES]

    @property
    def has_safetensors(self) -> bool:
        return any(self.folder.glob("model*.safetensors"))

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        files = set(self.optional_json(INDEX).get("weight_map", {}).values()) or {"model.safetensors"}
        found = {}
        for file in sorted(files):
            try:
                with safe_open(self.folder / file, "np") as shard:
                    for name in shard.keys():  # noqa: SIM118  (it is no mapping)
                        header, read = shard.get_slice(name), partial(_read, self.folder / file, name)
                        found[name] = StoredTensor(header.get_dtype(), tuple(header.get_shape()), read)
            except (OSError, SafetensorError) as error:
                raise Refusal(
                    f"{self.name}: cannot read {file}: {error}. The engine needs safetensors weights; "
                    "to measure without them, set `weights: random`"
                ) from None
        return found

    def check_tensor(self, name: str, shape: tuple[int, ...], types: tuple[str, ...] = FLOATS) -> None:
        if not (found := self.tensors.get(name)):
            raise Refusal(f"{self.name}: the checkpoint has no tensor {name}")
        if found.dtype not in types:
            raise Refusal(f"{self.name}: {name} is {found.dtype}: a quantized checkpoint. {OTHER_KINDS}")
        if found.shape != shape:
            raise Refusal(f"{self.name}: {name} has shape {found.shape}, but config.json says {shape}")

    def tensor(self, name: str) -> NDArray[Any]:
        import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16; slow, and most jobs do without)

        return self.tensors[name].read()


def _read(file: Path, name: str) -> NDArray[Any]:
    # Opened per tensor, so that pages already copied do not stay resident.
    with safe_open(file, "np") as shard:
        tensor: NDArray[Any] = shard.get_tensor(name)
    return tensor


def local(name: str) -> Checkpoint | None:
    """Return the model folder or the shipped shape of this name, or None if there is neither."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return Checkpoint(name, folder / "config.json")
    shipped = {file.stem: file for file in SHAPES.glob("*.json")}.get(name.lower())
    return Checkpoint(name, shipped) if shipped else None


def cached(name: str) -> Checkpoint:
    """Return a model that is local or already in the Hugging Face cache, without using the network."""
    if found := local(name):
        return found
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json")
    if not isinstance(config, str):
        raise Refusal(f"{name} is no longer in the Hugging Face cache. Fetch it again: speccost -R sweep")
    return Checkpoint(name, Path(config), revision=Path(config).parent.name)


def generation_config(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """Return a model's generation_config.json, which is empty if it has none, or None if this machine cannot tell."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(Refusal, ValueError, OSError):
        if (file := Path(name) / "config.json").is_file():
            return Checkpoint(name, file).optional_json(GENERATION_FILE)
        if isinstance(found := try_to_load_from_cache(name, GENERATION_FILE, revision=revision), str):
            return read_json(Path(found))
    return None


def fetch_config(name: str) -> Checkpoint:
    """Download only config.json and hf_quant_config.json, whether or not the architecture is supported."""
    if found := local(name):
        return found
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _from_the_hub(name):
        # A cached revision is kept, so that cells added later measure the same model.
        if not isinstance(try_to_load_from_cache(name, "config.json"), str):
            hf_hub_download(name, "config.json")
    _fetch_quant_file(found := cached(name))
    return found


def _fetch_quant_file(model: Checkpoint) -> None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # The cache also remembers that a file does not exist.
    if try_to_load_from_cache(model.name, QUANT_FILE, revision=model.revision) is not None:
        return
    try:
        hf_hub_download(model.name, QUANT_FILE, revision=model.revision)
    except Exception as error:
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        if any(getattr(each, "status_code", None) == HTTPStatus.NOT_FOUND for each in responses):
            # A mirror's 404 lacks the header on which the hub's client would note this itself.
            with suppress(OSError):
                write_text(model.folder.parents[1] / ".no_exist" / model.folder.name / QUANT_FILE, "")
        # A download that brought the weights would have brought this file.
        elif not any(model.folder.glob("*.safetensors")):
            raise Refusal(
                f"{model.name}: cannot tell whether it is quantized, since the request to Hugging Face for "
                f"{QUANT_FILE} failed ({type(error).__name__}). Run once with network access, "
                f"or give its folder in place of its name: {model.folder}"
            ) from None


def fetch(name: str, weights: bool) -> Checkpoint:
    """Download what is missing. The shape is checked before any weights come."""
    if (found := fetch_config(name)).shape and weights:
        fetch_weights(found)
    return found


def fetch_weights(model: Checkpoint) -> None:
    if model.folder == SHAPES:
        raise Refusal(
            f"{model.name} is a shipped shape, which has sizes but no weights: set `weights: random`"
        )
    if not model.revision:
        return
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if model.has_safetensors:
        disable_progress_bars()  # nothing to show
    for files in model.downloads:
        with _from_the_hub(model.name):
            snapshot_download(model.name, revision=model.revision, allow_patterns=files)
        if model.has_safetensors:
            return


@contextmanager
def _from_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors share no base class
        shapes = ", ".join(sorted(file.stem for file in SHAPES.glob("*.json")))
        raise Refusal(
            f"{name!r} is not a folder or a shipped shape ({shapes}), "
            f"and the Hugging Face hub did not supply it: {' '.join(str(error).split())}"
        ) from None
