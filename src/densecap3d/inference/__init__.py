"""Load a checkpoint, describe a scan, import published weights."""
