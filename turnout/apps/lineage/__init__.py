"""Records which process started which, so that an `app:` rule covers its children too."""
