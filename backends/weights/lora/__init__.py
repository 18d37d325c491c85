"""LoRA adapters, as PEFT saves them."""

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
