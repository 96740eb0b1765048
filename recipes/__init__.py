"""Other objectives than the scripts'. Each recipe has its own loop over a script's model."""
