"""Coverage-guided fuzzing of Turnout's parsers. See docs/testing.md."""
