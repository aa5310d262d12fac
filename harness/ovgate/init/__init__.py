"""Writes a project's first ovgate.toml, and its pipeline."""
