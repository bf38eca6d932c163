"""From points to captioned boxes, for training and inference alike."""
