"""An importer for each method by which other programs quantize, and what those share."""
