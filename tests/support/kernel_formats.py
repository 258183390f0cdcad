"""The formats that the Pallas kernels are tested in."""

import gizquant_jax as gq
from gizquant_jax._formats.levels import TableLevels
from gizquant_jax._formats.trellis import RingFormat
from gizquant_jax.pallas import common
from tests.support.helpers import (
    EVERY,
    formats_of,
)

WITH_KERNELS = [name for name in EVERY if not common.unsupported(gq.formats.FORMATS[name])]
TRELLISES = formats_of(RingFormat)
"""Of these, only the forward product has kernels."""


def representatives():
    """A few formats that between them have every class and kind of levels. 4 bits go first."""
    chosen = []
    covered = set()
    schemes = sorted(
        map(gq.formats.parse_format, WITH_KERNELS), key=lambda scheme: scheme.bits != 4
    )
    # Formats that bring both a new class and new levels keep the list short.
    for news in (2, 1):
        for scheme in schemes:
            levels = scheme.decoding.levels
            kind = TableLevels if isinstance(levels, TableLevels) else levels
            traits = {type(scheme), (kind, common.has_grid_table(scheme))}
            if len(traits - covered) >= news:
                chosen.append(scheme.name)
                covered |= traits
    return chosen


REPRESENTATIVES = representatives()
