"""What a session is told: its data flow, options and device."""
