"""The backbone, LoRA and the head, and the engines that give per-record gradients."""
