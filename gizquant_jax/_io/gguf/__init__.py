"""GGUF: its files, the blocks of its types, and the gguf package under both."""
