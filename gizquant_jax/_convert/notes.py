"""Notes about tensors: one line for each kind, however many tensors it concerns."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence


@dataclasses.dataclass(frozen=True)
class Note:
    """What is said of one tensor and of several. Equal notes are counted together."""

    singular: str
    plural: str

    def about(self, names: Sequence[str]) -> str:
        if len(names) == 1:
            return f"{names[0]!r} {self.singular}"
        return f"{len(names)} tensors, such as {names[0]!r}, {self.plural}"


def counted(notes: Iterable[tuple[str, Note]]) -> list[str]:
    """A line for each kind among these pairs of a tensor's name and a note."""
    names: dict[Note, list[str]] = defaultdict(list)
    for name, note in notes:
        names[note].append(name)
    return [note.about(its_names) for note, its_names in names.items()]
