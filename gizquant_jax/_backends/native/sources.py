"""What the library is built from. `setup.py` runs this file, so it imports nothing of ours."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent / "cpp"
UNITS = [*sorted(FOLDER.glob("isa/*.cc")), *sorted(FOLDER.glob("*.cc"))]
"""The slowest to compile come first, so that parallel jobs finish together."""
HEADERS = sorted(FOLDER.rglob("*.h"))

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-ffp-contract=off",  # Otherwise the encoder's bytes would depend on the instruction set.
]


def digest() -> int:
    """A number that changes with the sources, by which a stale build is known."""
    contents = b"".join(path.read_bytes() for path in UNITS + HEADERS)
    return int.from_bytes(hashlib.sha256(contents).digest()[:7])
