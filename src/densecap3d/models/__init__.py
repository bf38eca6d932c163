"""The networks and caption decoding."""
