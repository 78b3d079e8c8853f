"""What the daemon observes of its traffic and its nodes. Nothing here changes a verdict."""
