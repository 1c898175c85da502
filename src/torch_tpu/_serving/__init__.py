"""The device's side of the continuous batching in `transformers`. See docs/serving.md."""
