"""All that this layer knows of particular libraries. It never imports one."""
