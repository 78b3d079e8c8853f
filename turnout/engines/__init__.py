"""What each engine can express, and its config writer."""
