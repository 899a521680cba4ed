"""Text to tokens and back: templates, trimming, detokenising and stop strings."""
