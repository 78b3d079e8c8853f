# The relay makes it, and Python knows it as `intake.Reception`.
