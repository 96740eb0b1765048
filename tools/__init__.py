"""Small programs for users. Each runs as a file in a checkout, and most as an installed command."""
