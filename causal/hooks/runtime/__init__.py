"""Runs the user's model with actions hooked in, and hands it back as it was."""
