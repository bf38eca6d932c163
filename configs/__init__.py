"""The shipped configs, which `--config NAME` finds by name."""
