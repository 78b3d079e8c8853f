"""Facts, rules, verdicts and the classifier. Nothing here does I/O."""
