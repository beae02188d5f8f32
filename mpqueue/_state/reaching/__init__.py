"""From code to the variables that it can reach."""
