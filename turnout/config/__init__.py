"""The YAML file: its model, its store and its edits."""
