"""`python -m causeway` is the `causeway` command."""

from causeway.cli.main import main

main()
