"""Runs a pass that suits no family as another pass, on tensors that XLA rearranges."""
