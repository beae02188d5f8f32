"""Bytes between processes. Any of them may be killed at any instruction."""
