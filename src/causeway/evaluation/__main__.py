"""The harness's own command, with Causeway's model registered."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()
