"""Text to tokens and back: templates, trimming, detokenising, stop strings, tools and grammars."""
