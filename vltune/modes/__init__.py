"""What the scripts do besides training: check, evaluate, predict, ask and export."""
