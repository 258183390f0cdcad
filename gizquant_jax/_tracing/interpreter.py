"""Evaluating a jaxpr with some operands lazy.

An equation without a lazy operand is bound as it is. For the others, a rule gives the results
without decoding the weight. Where no rule applies, the weight is made dense.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Primitive

from gizquant_jax._core import jax_compat
from gizquant_jax._tracing.lazy_weight import LazyWeight, NeedsDense
from gizquant_jax._tracing.product import Product

Values = Sequence[Any]
"""Arrays and lazy weights."""


class Rule(NamedTuple):
    """How one primitive acts on lazy weights."""

    apply: Callable[..., Any]
    """`(interpreter, equation, *operands)` to the result or results. It may raise `NeedsDense`."""
    understood: str = ""
    """The parameters that `apply` honours or that cannot change a result, separated by spaces."""


Rules = Mapping[Primitive | str, Rule]


def is_lazy(value: object) -> bool:
    return isinstance(value, LazyWeight)


def operation_name(equation: JaxprEqn) -> str:
    return str(jax_compat.primitive_of(equation))


class Interpreter(abc.ABC):
    computes_result = True
    """Whether the caller wants the function's results and gradients, or only watches it run."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    @abc.abstractmethod
    def multiply(self, product: Product) -> Array:
        """The product's result. It raises `NeedsDense` to leave it to the dense weight."""

    def lazy(self, name: str, leaf: Any, in_first_argument: bool) -> LazyWeight:
        """What stands for a weight among the arguments."""
        return LazyWeight.of(name, leaf)

    def densify(self, weight: LazyWeight, cause: str) -> Array:
        """The array that a weight stands for. `cause` describes the operation that needs it."""
        return weight.dense()

    def warn(self, message: str) -> None:  # noqa: B027
        """Hear of something that leaves the results right, but that the user may not expect."""

    def schedule(self, jaxpr: Any, operands: Values) -> list[list[JaxprEqn]]:
        """The equations in the order of their evaluation, alone or as `siblings` groups them."""
        return [[equation] for equation in jaxpr.eqns]

    def before_siblings(self, siblings: Sequence[tuple[JaxprEqn, Values]]) -> None:  # noqa: B027
        """See the products that are evaluated next, each with its operands."""

    def after_equation(
        self, equation: JaxprEqn, operands: Values, results: Values, by_rule: bool
    ) -> Values:
        """See, and maybe replace, the results of an equation that had lazy operands."""
        return results

    def after_run(self, jaxpr: Any, assigned: set[str]) -> None:  # noqa: B027
        """See the whole function's jaxpr, and the names of the leaves that it assigned in place."""

    def run_on_shard(
        self, jaxpr: Any, operands: Values, manual_axes: tuple[str, ...]
    ) -> tuple[list[Array], Any]:
        """The results of a `shard_map`'s body, and a replicated pytree for `after_shard_map`."""
        return self.run_to_arrays(jaxpr, operands, "a result of shard_map"), None

    def after_shard_map(self, collected: Any) -> None:  # noqa: B027
        """Receive what `run_on_shard` collected."""

    def as_array(self, value: Any, cause: str) -> Any:
        return self.densify(value, cause) if is_lazy(value) else value

    def run_to_arrays(self, jaxpr: Any, operands: Values, cause: str) -> list[Array]:
        return [self.as_array(result, cause) for result in self.run(jaxpr, operands)]

    def run(self, closed_jaxpr: Any, operands: Values) -> list[Any]:
        """The results of a jaxpr, of which some may be lazy."""
        jaxpr, constants = jax_compat.open_jaxpr(closed_jaxpr)
        environment = dict(zip(jaxpr.constvars, constants, strict=True))
        steps = self.schedule(jaxpr, operands)
        last_use: dict[int, JaxprEqn | None] = {
            id(var): each for step in steps for each in step for var in each.invars
        }
        last_use.update({id(var): None for var in jaxpr.outvars})

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else environment[var]

        def write(variables: Sequence[Any], values: Values) -> None:
            for var, value in zip(variables, values, strict=True):
                environment[var] = value.with_sharding_of(var.aval) if is_lazy(value) else value

        def take(equation: JaxprEqn, step: Sequence[JaxprEqn]) -> None:
            source = equation.source_info
            name_stack = source_info_util.current_name_stack() + source.name_stack
            source_context = source_info_util.user_context(source.traceback, name_stack=name_stack)
            with source_context, equation.ctx.manager:
                if len(step) > 1 and equation is step[0]:
                    self.before_siblings([(each, list(map(read, each.invars))) for each in step])
                results = self.evaluate(equation, [read(var) for var in equation.invars])
            write(equation.outvars, results)
            for var in equation.invars:  # Outside `jit`, this is what frees activations.
                if last_use[id(var)] is equation and not isinstance(var, Literal):
                    environment.pop(var, None)

        write(jaxpr.invars, operands)
        for step in steps:
            for equation in step:
                take(equation, step)
        return [read(var) for var in jaxpr.outvars]

    def evaluate(self, equation: JaxprEqn, operands: Values) -> Values:
        """The results of any one equation."""
        if not any(map(is_lazy, operands)):
            return jax_compat.bind(equation, operands)
        try:
            results = self._apply_rule(equation, operands)
        except NeedsDense as obstacle:
            cause = str(obstacle) or operation_name(equation)
        else:
            return self.after_equation(equation, operands, results, by_rule=True)
        results = jax_compat.bind(equation, [self.as_array(value, cause) for value in operands])
        return self.after_equation(equation, operands, results, by_rule=False)

    def _apply_rule(self, equation: JaxprEqn, operands: Values) -> Values:
        rule = self.rules.get(jax_compat.primitive_of(equation))
        if rule is None:
            raise NeedsDense
        for name, value in jax_compat.params_of(equation).items():
            if value is not None and name not in rule.understood.split():
                raise NeedsDense(f"{operation_name(equation)} with the parameter `{name}`")
        results = rule.apply(self, equation, *operands)
        return results if equation.primitive.multiple_results else [results]
