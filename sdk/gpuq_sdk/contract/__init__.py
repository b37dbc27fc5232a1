"""What both ends of a call must agree on: limits, options, values, units and names."""
