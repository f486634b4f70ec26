"""From images to batches: decoding, caching, sampling and augmentation."""
