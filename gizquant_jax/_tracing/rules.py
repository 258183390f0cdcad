"""Every primitive that a lazy weight can pass through. `docs/fuse.md` lists them for users."""

from gizquant_jax._tracing import (
    array_rules,
    control_flow,
    custom_derivatives,
    product_rules,
    sharding_rules,
)
from gizquant_jax._tracing.interpreter import Rules

RULES: Rules = {
    **array_rules.RULES,
    **control_flow.RULES,
    **custom_derivatives.RULES,
    **product_rules.RULES,
    **sharding_rules.RULES,
}
