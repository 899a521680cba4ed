"""The engine knows token ids only: scheduler, KV blocks, prefix cache and speculation."""
