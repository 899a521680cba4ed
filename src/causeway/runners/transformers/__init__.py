"""The torch runner: transformers' own modelling code, on any device, behind our engine."""
