"""A KV cache whose older tokens are packed, and attention that reads it as it is."""
