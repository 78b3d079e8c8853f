"""Other tools' configurations, in and out."""
