"""A T5X step: its arrays, the config.gin of its run, and its vocabulary."""

from unshard.containers.place import Place
from unshard.errors import Causes
from unshard.sources import other_models
from unshard.sources.checkpoint import Checkpoint, TokenizerSource, find_packed
from unshard.sources.findings import Findings
from unshard.sources.save_names import is_save, step_number
from unshard.sources.settings import Settings, Supplied
from unshard.sources.t5x import arrays, network, t5_model, tensors
from unshard.sources.t5x.gin import Gin

GIN = "config.gin"
_FILE = "checkpoint"


def is_step(folder: Place) -> bool:
    names = folder.names()
    if any(is_save(name) for name in names):
        return False
    return (
        (folder / _FILE).is_file()
        or any((folder / "state" / name).exists() for name in (_FILE, "_METADATA"))
        or any(name.endswith("_METADATA") or name.startswith("target.") for name in names)
    )


def load(source: Place, supplied: Supplied) -> Checkpoint:
    folder = source if source.is_dir() else source.parent
    step_folder = folder.parent if folder.name == "state" else folder
    if source.is_dir() and (source / "state").is_dir():
        folder = source / "state"
    file = source if source.is_file() else folder / _FILE
    is_orbax = folder.name == "state" or (folder / "_METADATA").exists()
    if (folder / "manifest.ocdbt").exists() or (is_orbax and not file.exists()):
        stored, saved_step = arrays.from_ocdbt(folder), None
    else:
        stored, saved_step = arrays.from_msgpack(file)

    other_models.refuse_by_name(stored)
    # A file under a name of its own lies in the run folder, not in a step folder.
    folders = [step_folder, step_folder.parent] if file.name == _FILE else [step_folder]
    settings = _read_settings(folders, supplied)
    found = Findings(settings)
    gated = any(".wi_0." in path for path in stored)
    linear_first = t5_model.read_activation(settings, found, gated)
    tokenizer = _tokenizer(settings, folders)
    with settings.causes.gather():
        inventory = tensors.name_tensors(stored, settings, linear_first)
        model = t5_model.build(settings, found, inventory, tensors.has_shared_table(stored))
    settings.finish()

    named_step = step_number(step_folder.name if file.name == _FILE else file.name)
    return Checkpoint(
        format=f"T5X ({'Orbax' if is_orbax else 'msgpack'})",
        step=saved_step if named_step is None else named_step,
        model=model,
        inventory=inventory,
        tokenizer=tokenizer,
        padding=None,
        unknown_settings=[],  # an unknown key of the network is refused
        notes=settings.notes,
    )


def _read_settings(folders: list[Place], supplied: Supplied) -> Settings:
    file = next((folder / GIN for folder in folders if (folder / GIN).exists()), None)
    causes = Causes()
    gin = file and Gin(file)
    values = network.read_gin(gin, causes) if gin else {}
    if values.get("network_is_complete"):
        # The gin then holds every setting, also those that it leaves to T5X's code.
        supplied = Supplied(supplied.stated)
    settings = Settings(values, GIN, "T5X", supplied)
    settings.causes += causes
    if gin and gin.missing_includes:
        settings.note(
            f"{GIN} includes files that are not in the run folder. What it does not set itself "
            "was treated as if there were no gin file."
        )
    return settings


def _tokenizer(settings: Settings, folders: list[Place]) -> TokenizerSource:
    kind = settings.text("vocabulary") or "SentencePieceVocabulary"
    named = settings.text("sentencepiece_model_file")
    packed = find_packed(named, folders)
    obstacle = None
    if kind not in ("SentencePieceVocabulary", "ByteVocabulary"):
        obstacle = f"it is a {kind}, which is not supported"
    elif settings.peek("normalizer_spec_overrides"):
        obstacle = "the gin overrides its normalizer"
    return TokenizerSource(
        kind="bytes" if kind == "ByteVocabulary" else "sentencepiece",
        named=named,
        packed=(packed,) if packed and not obstacle else (),
        obstacle=obstacle,
        additions="seqio",
        sentinels=settings.count("extra_ids"),
        sentinels_reversed=settings.flag("reverse_extra_ids", True),
        adds_eos=True,
        decoder_start="pad",
        default_ids={"pad": 0, "eos": 1},
    )
