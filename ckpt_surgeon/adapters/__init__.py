"""PEFT's LoRA adapters: their tensor names, their config, and the arithmetic of merging."""
