"""rcp-outside: a plugin for rcp."""
