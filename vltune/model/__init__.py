"""Loading pretrained checkpoints, and applying LoRA, quantization, FSDP and feature caching."""
