"""From lines and columns to a job's arguments, and from those to the words of its command."""
