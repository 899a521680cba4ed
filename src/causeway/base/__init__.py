"""What every layer uses: errors, options, validation, JSON and the limits of the machine."""
