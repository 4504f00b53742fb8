"""A session's settings: its data flow, options, patterns and device."""
