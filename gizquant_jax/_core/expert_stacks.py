"""Which axis of a stack of experts is summed over, as far as names and shapes tell.

Most mixtures store `[experts, outputs, inputs]`. gpt-oss, Llama 4 and others store
`[experts, inputs, outputs]` under the very same names, so only the shapes can decide.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from gizquant_jax._core.tensor_kinds import Kind, Shape, kinds_of

_INTO_HIDDEN_LAYER = (
    r"(?:gate_up|gate_and_up|gate|up)(?:_projs?)?|input_linear|fc1|mlp1|w1|w3|w13|v1|wi(?:_[01])?"
)
_OUT_OF_HIDDEN_LAYER = r"down(?:_projs?)?|output_linear|fc2|mlp2|w2|wo"
_PROJECTION = re.compile(
    rf"(?P<mlp>(?:.*\.)?)(?:{_INTO_HIDDEN_LAYER}|(?P<down>{_OUT_OF_HIDDEN_LAYER}))"
    r"(?:[._](?:weight|kernel))?(?:\.value)?"
)
_DBRX_DOWN = "ffn.experts.mlp.w2"
"""DBRX joins its experts into one matrix, which for this projection is `[inputs, outputs]`."""


def _input_axis(up: Shape, down: Shape, model_widths: Collection[int]) -> int | None:
    """The input axis of both projections of one MLP, unless their shapes leave it open."""
    if up[0] != down[0]:
        return None
    fitting = []
    for inputs, outputs in ((1, 2), (2, 1)):
        if up[inputs] != down[outputs]:
            continue
        if up[outputs] == 2 * down[inputs]:  # Gate and up are fused. That fits only one way round.
            return inputs
        if up[outputs] == down[inputs] and up[inputs] in model_widths:
            fitting.append(inputs)
    return fitting[0] if len(fitting) == 1 else None


def input_axes(shapes: Mapping[str, Shape], hidden_size: int | None = None) -> dict[str, int]:
    """The input axis of each stack of experts for which it is certain.

    Args:
        shapes: Those of all of a model's tensors, by name.
        hidden_size: The width of the residual stream. By default, the routers' shapes give it.
    """
    ups: dict[str, list[str]] = defaultdict(list)
    downs: dict[str, str] = {}
    for name, shape in shapes.items():
        if len(shape) == 3 and (match := _PROJECTION.fullmatch(name)):
            if match["down"]:
                downs[match["mlp"]] = name
            else:
                ups[match["mlp"]].append(name)
    axes = {name: 0 for name in shapes if name.endswith(_DBRX_DOWN) and len(shapes[name]) == 2}
    if not downs:
        return axes
    routers = [name for name, kind in kinds_of(shapes).items() if kind is Kind.ROUTER]
    widths = {hidden_size} if hidden_size else {max(shapes[name]) for name in routers}
    for mlp, down in downs.items():
        found = {_input_axis(shapes[up], shapes[down], widths) for up in ups[mlp]}
        if len(found) == 1 and (axis := found.pop()) is not None:
            axes |= dict.fromkeys([*ups[mlp], down], axis)
    return axes
