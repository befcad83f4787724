"""The backbone, LoRA and head; per-record gradient engines; local DP steps."""
