"""LoRA adapters: PEFT's files, where a model takes them, and their way onto a device."""
