"""Releases coming in, and what is done to them: LoRA, quantising, sharding and caching."""
