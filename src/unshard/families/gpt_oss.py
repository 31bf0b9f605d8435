"""GPT-OSS: attention with sinks, and clamped experts that are stored as [experts, in, out]."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from unshard.families import decoder
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.families.scope import Scope, Weight
from unshard.sources.model import Model
from unshard.sources.ops.experts import ROUTER, Experts, Router
from unshard.sources.ops.mlp import GATE, UP
from unshard.sources.roles import OUTPUT, Role
from unshard.weights.rules import Alternated, Expression, Joined, Transposed

_USUAL_CLAMP = 7.0


def config(model: Model) -> Config:
    mixture, values = (
        first(model, Experts),
        decoder.config(model) | attention.windows_by_layer(model),
    )
    scaling = values["rope_scaling"]
    return values | {
        "hidden_act": "silu",  # which the class does not read
        "rope_scaling": replace(scaling, value=scaling.value or {"rope_type": "default"}),
        "sliding_window": values["sliding_window"]
        if values["sliding_window"].value
        else model.cite("context"),
        "attention_bias": True,
        "num_local_experts": mixture.cite("count"),
        "num_experts_per_tok": mixture.router.cite("top_k"),
        "swiglu_limit": mixture.expert.cite("clamp", mixture.expert.clamp or _USUAL_CLAMP),
    }


def computes(config: Config) -> Model:
    expert = mlp.computed(config, activation="quick_gelu", has_bias=True)
    mixture = Experts(
        count=config["num_local_experts"],
        expert=replace(expert, clamp=config["swiglu_limit"], up_offset=1.0),
        router=Router(top_k=config["num_experts_per_tok"], has_bias=True),
    )
    heads = attention.by_layer_type(config, attention.with_biases(config, has_sinks=True))
    return decoder.computed(config, heads, mixture)


def _stacked(op: Experts, scope: Scope) -> Iterator[Weight]:
    yield from scope.linear(ROUTER, "router", (op.count, scope.hidden), bias=True)
    width, hidden = op.expert.width, scope.hidden
    for name, parts, (outputs, inputs) in [
        ("gate_up_proj", (GATE, UP), (width, hidden)),
        ("down_proj", (OUTPUT,), (hidden, width)),
    ]:
        for end, shape in [("", (outputs, inputs)), ("_bias", (outputs,))]:
            stack = (op.count, *shape[1:], len(parts) * outputs)
            for expert, part in product(range(op.count), parts):
                role = Role(scope.owner._replace(expert=expert), part, is_bias=bool(end))
                join = partial(_stack, alternating=len(parts))
                yield Weight(role, f"{scope.path}.experts.{name}{end}", shape, True, join, stack)


def _stack(weights: tuple[Expression, ...], alternating: int) -> Expression:
    """Expert after expert, each transposed, with gate and up columns taking turns."""
    each = [
        tuple(map(Transposed, weights[i : i + alternating]))
        for i in range(0, len(weights), alternating)
    ]
    return Joined(tuple(Alternated(own) if alternating > 1 else own[0] for own in each))


def fault_in_version_4(config: Config) -> str | None:
    return "this class always clamps at 7" if config["swiglu_limit"] != _USUAL_CLAMP else None


GPT_OSS = Family(
    architecture="GptOssForCausalLM",
    model_type="gpt_oss",
    config=config,
    computes=computes,
    names=decoder.NAMES.but(Experts.kind, weights=_stacked).with_peft(alternates_gate_and_up=True),
    folds=(attention.rope_by_halves, attention.score_scale_into_queries),
    fault_in_version_4=fault_in_version_4,
)
