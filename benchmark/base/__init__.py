"""What everything else builds on: errors, units, files, options and settings."""
