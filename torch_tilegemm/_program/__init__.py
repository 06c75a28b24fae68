"""Programs: Python functions that run inside a product's kernel."""
