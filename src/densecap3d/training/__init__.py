"""LightningModules, and the callbacks that schedule, reward and evaluate them."""
