"""Any causal language model of transformers as a `Decoder`. It needs the extra `torch`."""
