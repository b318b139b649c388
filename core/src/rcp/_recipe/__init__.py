"""From TOML files and `--set` to validated components, and back."""
