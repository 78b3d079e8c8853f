"""Coverage-guided fuzzing of Turnout's parsers. See docs/fuzzing.md."""
