"""Choosing codes."""
