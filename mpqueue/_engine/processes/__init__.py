"""The caller's side of its children: starts the template, replaces workers, ends their jobs, shows their output."""
