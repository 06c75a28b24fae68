"""The ops as PyTorch sees them: every rule of the interface, on each back end."""
