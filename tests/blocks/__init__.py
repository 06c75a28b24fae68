"""The fused blocks and `patch`, against stock PyTorch."""
