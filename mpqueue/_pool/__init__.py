"""`Pool`: checks arguments, calls the engine, and presents the results."""
