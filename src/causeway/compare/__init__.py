"""Two handlers or models on the same payloads: where their replies differ, and what each costs."""
