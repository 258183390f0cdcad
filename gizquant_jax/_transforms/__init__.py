"""Functions of whole pytrees and whole models."""
