"""What reproduces the figures in docs/. Run each from the checkout, as python -m benchmarks.NAME."""
