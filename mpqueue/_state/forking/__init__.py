"""What a fork of the caller has to mind: open files, threads and signal handlers."""
