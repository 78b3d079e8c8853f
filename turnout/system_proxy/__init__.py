"""Points the desktop's proxy setting at Turnout, and puts it back."""
