"""Objects to bytes and back: values, functions, the script's globals, exceptions."""
