"""The shard cache, training samples and the LightningDataModule."""
