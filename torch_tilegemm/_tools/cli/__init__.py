"""The commands of `python -m torch_tilegemm`, one module each."""
