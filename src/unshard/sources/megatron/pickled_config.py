"""A pickled OmegaConf tree as plain values. References stay text."""

from typing import Any

from unshard.containers import limits
from unshard.containers.unpickle import Inert


def unwrap_with_root(hyper_parameters: Any) -> tuple[Any, Any]:
    """The model's settings, and the whole training config that their references start from."""
    config = hyper_parameters
    if isinstance(config, dict):
        config = config.get("cfg", config)
    root = config
    for _ in range(limits.NESTING):
        state = root.state if isinstance(root, Inert) else None
        if isinstance(state, dict) and state.get("_parent") is not None:
            root = state["_parent"]
    return _Unwrapper().plain(config, 0), _Unwrapper().plain(root, 0)


class _Unwrapper:
    def __init__(self) -> None:
        self._count = 0

    def plain(self, node: Any, depth: int) -> Any:
        self._count += 1
        limits.enforce("The pickled config", "nesting", depth, limits.NESTING)
        limits.enforce("The pickled config", "values", self._count, limits.CONFIG_VALUES)
        if isinstance(node, Inert) and isinstance(node.state, dict):
            node = node.state.get("_content", node.state.get("_val"))
        if isinstance(node, dict):
            return {key: self.plain(value, depth + 1) for key, value in node.items()}
        if isinstance(node, list):
            return [self.plain(value, depth + 1) for value in node]
        return node
