"""The `causeway` command, with a file for each of its commands."""
