"""Config synthesis: what a checkpoint will become. Nothing here reads weights or writes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from unshard.containers.inputs import Inputs
from unshard.containers.model_folder import ADAPTER_CONFIG
from unshard.engines.notes import engine_notes
from unshard.errors import Causes, Refusal
from unshard.families import peft_folder
from unshard.families.choice import choose
from unshard.families.fit import Fit
from unshard.families.tensors import Tensors
from unshard.parity.verdict import NEEDS_VERSION_5
from unshard.pipeline import given_config, tokens
from unshard.pipeline.options import Options, parse_size
from unshard.pipeline.record import json_bytes
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.model import Cited, Kind
from unshard.sources.roles import EMBEDDING, HEAD, Role
from unshard.tokenizer.export import SourceTokenizer
from unshard.weights.plan import Plan, Shard, make_plan
from unshard.weights.rules import Rule


@dataclass(frozen=True)
class Peft:
    config: dict[str, Any]
    base: Plan  # of what the adapter is loaded over. It is not written.


@dataclass(frozen=True)
class Target:
    """The Transformers folder that is planned."""

    kind: Kind
    config: dict[str, Any]
    origins: dict[str, str]
    generation_config: dict[str, Any] | None
    plan: Plan
    tokenizer: SourceTokenizer | None  # the source's, whether or not it is exported
    exports_tokenizer: bool
    special_ids: tokens.SpecialIds
    notes: list[str]
    peft: Peft | None  # `config` is then the base's

    @property
    def all_shards(self) -> list[Shard]:
        return self.plan.shards + (self.peft.base.shards if self.peft else [])

    @property
    def unread_roles(self) -> Collection[Role]:
        """An adapter is proven over its whole base, and known by it."""
        return () if self.peft else self.plan.unused

    @property
    def architecture(self) -> str:
        return str(self.config["architectures"][0])

    def small_files(self) -> dict[str, bytes]:
        """All that Transformers reads, but for the weights."""
        main = {ADAPTER_CONFIG: self.peft.config} if self.peft else {"config.json": self.config}
        documents = main | {"generation_config.json": self.generation_config}
        if len(shards := self.plan.shards) > 1:
            documents["model.safetensors.index.json"] = {
                "metadata": {"total_size": sum(output.nbytes for output in self.plan.outputs)},
                "weight_map": {
                    o.rule.target: shard.file for shard in shards for _, o in shard.outputs
                },
            }
        files = {
            name: json_bytes(values) for name, values in documents.items() if values is not None
        }
        return files | (self.tokenizer.files() if self.tokenizer and self.exports_tokenizer else {})


def synthesize(
    checkpoint: Checkpoint, options: Options, inputs: Inputs, needs_tokenizer: bool
) -> Target:
    inventory = checkpoint.inventory
    if not (table := inventory.parameters.get(EMBEDDING)) or len(table.pieces[0].shape) != 2:
        raise Refusal("The checkpoint has no word embedding, so it is not a whole language model.")
    given = given_config.read(options, inputs)
    notes = checkpoint.notes + inventory.notes
    causes = Causes()
    tokenizer = fit = None
    rows, rows_origin = checkpoint.embedding_rows, ""
    with causes.gather():
        required = needs_tokenizer and not (options.no_tokenizer or options.tokenizer_optional)
        tokenizer = tokens.open_tokenizer(checkpoint.tokenizer, options, inputs, required)
        is_users = bool(options.tokenizer) or not checkpoint.tokenizer.packed
        rows, rows_origin = tokens.rows_to_keep(checkpoint, tokenizer, is_users, notes)
    with causes.gather():
        exported = None if options.no_tokenizer else tokenizer
        fit = choose(
            checkpoint.model,
            checkpoint.named_class,
            options.encoder_only,
            splits_like_qwen=lambda words: not exported or exported.splits_like_qwen(words),
        )
    if fit is None:
        raise Refusal(*causes)
    with causes.gather():
        plan, peft = _plan(fit, checkpoint, rows, options)
    causes.refuse_if_any()

    if fit.fault_in_version_4:
        notes.append(f"This model {NEEDS_VERSION_5}: in 4.57, {fit.fault_in_version_4}.")
    ids = tokens.special_ids(checkpoint.tokenizer, tokenizer, given)
    special = {"bos_token_id": ids.bos, "eos_token_id": ids.eos, "pad_token_id": ids.pad}
    if checkpoint.tokenizer.decoder_start:
        special["decoder_start_token_id"] = ids.decoder_start
    if not tokenizer and options.tokenizer_optional:
        notes.append(
            "The checkpoint holds no tokenizer, so none was written. --tokenizer adds one."
        )
    values = {
        "architectures": Cited([fit.architecture], "chosen from the math"),
        "model_type": fit.family.model_type,
        **fit.config,
        "vocab_size": Cited(value=rows, origin=rows_origin),
        **{key: Cited(value=value, origin=ids.origin) for key, value in special.items()},
        "torch_dtype": Cited(value=plan.dtype, origin="--dtype" if options.dtype else "as stored"),
    }
    config = {key: v.value if isinstance(v, Cited) else v for key, v in values.items()}
    origins = {
        key: v.origin if isinstance(v, Cited) else "follows from the class"
        for key, v in values.items()
    }
    notes += given_config.compare(given, options, config)

    if exported:
        notes += exported.vocabulary.carried.notes
    notes += engine_notes(fit.architecture, config, fit.source)
    generation = tokens.generation_config(checkpoint.tokenizer, tokenizer, ids)
    return Target(
        kind=fit.source.kind,
        config=config,
        origins=origins,
        generation_config=None if options.encoder_only else generation,
        plan=plan,
        tokenizer=tokenizer,
        exports_tokenizer=tokenizer is not None and not options.no_tokenizer,
        special_ids=ids,
        notes=notes,
        peft=peft,
    )


def _plan(
    fit: Fit, checkpoint: Checkpoint, rows: int, options: Options
) -> tuple[Plan, Peft | None]:
    inventory, size = checkpoint.inventory, parse_size(options.max_shard_size)
    tensors = Tensors(fit, checkpoint.embedding_rows, rows, inventory.adapter)
    if not options.adapter:
        decoder = (r for r in inventory.parameters if r == HEAD or r.owner.stack == "decoder")
        unused = dict.fromkeys(
            decoder if options.encoder_only else (), "only the encoder was asked for"
        )
        return make_plan(tensors.rules(), inventory, unused, options.dtype, size), None

    def planned(rules: list[Rule], dtype: str | None, size: int | None) -> Plan:
        used = {role for rule in rules for role in rule.expression.roles}
        unused = dict.fromkeys(inventory.parameters.keys() - used, "it stays in the base")
        return make_plan(rules, inventory, unused, dtype, size)

    # Planning the merge refuses tensors that are missing or have no place, as neither below would.
    make_plan(tensors.rules(), inventory, {}, None, size)
    rules, config = peft_folder.lay_out(tensors, inventory)
    base = planned(Tensors(fit, checkpoint.embedding_rows, rows).rules(), None, size)
    return planned(rules, options.dtype, None), Peft(config, base)
