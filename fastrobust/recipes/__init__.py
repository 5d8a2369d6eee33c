"""The settings that `fastrobust train` knows by name, as TOML files."""
